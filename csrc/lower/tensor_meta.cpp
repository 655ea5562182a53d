#include "lower/tensor_meta.h"

#include <c10/util/Exception.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <ranges>

namespace torchtpu::lower {

using ir::Dims;

Dims strides_in_order(const Dims& shape, const Dims& order) {
  Dims strides(shape.size());
  int64_t stride = 1;
  bool has_overflowed = false;
  for (const int64_t dim : std::views::reverse(order)) {
    TORCH_CHECK(!has_overflowed, "Stride calculation overflowed with sizes=", c10::IntArrayRef(shape));
    strides[dim] = stride;
    has_overflowed = c10::mul_overflows(stride, std::max<int64_t>(shape[dim], 1), &stride);
  }
  return strides;
}

TensorMeta TensorMeta::contiguous(const ir::Type& type) {
  return {type.dtype, type.shape, strides_in_order(type.shape, ir::range(type.rank()))};
}

int64_t TensorMeta::span() const {
  int64_t last = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    last += (sizes[dim] - 1) * strides[dim];
  }
  return (last + 1) * ir::item_size(dtype);
}

Dims TensorMeta::memory_order() const {
  Dims order = ir::range(std::ssize(sizes));
  std::ranges::sort(order, {}, [&](int64_t dim) { return std::pair(-strides[dim], dim); });
  return order;
}

bool TensorMeta::matches(const TensorMeta& other) const {
  if (dtype != other.dtype || sizes != other.sizes) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && strides[dim] != other.strides[dim]) return false;
  }
  return true;
}

bool TensorMeta::is_row_major() const {
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0; stride *= sizes[dim]) {
    if (sizes[dim] > 1 && strides[dim] != stride) return false;
  }
  return true;
}

bool TensorMeta::is_channels_last() const {
  if (sizes.size() == 4) return c10::is_channels_last_strides_2d(sizes, strides);
  return sizes.size() == 5 && c10::is_channels_last_strides_3d(sizes, strides);
}

Dims TensorMeta::same_format(const Dims& shape) const {
  const int64_t rank = std::ssize(shape);
  const bool last = is_channels_last() && shape.size() == sizes.size();
  return strides_in_order(shape, last ? ir::join(ir::join({0}, ir::range(2, rank)), {1}) : ir::range(rank));
}

Dims TensorMeta::dense_strides() const {
  // An expanded dimension says nothing about order, so it keeps its position.
  Dims order = ir::range(std::ssize(sizes));
  Dims placed = memory_order();
  placed.erase(std::remove_if(placed.begin(), placed.end(), [&](int64_t dim) { return strides[dim] == 0; }),
               placed.end());
  const int64_t* next = placed.begin();
  for (int64_t& dim : order) {
    if (strides[dim] != 0) dim = *next++;
  }
  const TensorMeta dense{dtype, sizes, strides_in_order(sizes, order)};
  return matches(dense) ? strides : dense.strides;
}

}  // namespace torchtpu::lower
