// Ops that move elements without computing on them.
#include <c10/core/WrapDimMinimal.h>

#include "lower/common.h"

namespace torchtpu::lower {
namespace {

Value cat(const Tensors& tensors, int64_t dim) {
  Values parts;
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() > 0) parts.push_back(tensor.as(expected().dtype));
  }
  return parts.empty() ? full(expected().type(), 0) : concatenate(parts, wrap_dim(dim, parts[0].rank()));
}

// One concatenation, where PyTorch's own kernel makes an op for each chunk, and so for each rank.
Value chunk_cat(const Tensors& tensors, int64_t dim, int64_t chunks) {
  TORCH_CHECK(!tensors.empty() && chunks > 0, "expected at least one tensor and one chunk");
  dim = wrap_dim(dim, tensors[0].rank());
  Values parts;
  for (const Tensor& x : tensors) {
    expect_same_dtype(x, tensors[0]);
    TORCH_CHECK(x.numel() > 0 && x.rank() > dim && take(x.shape(), range(dim)) == take(tensors[0].shape(), range(dim)),
                "expected tensors with elements, whose sizes agree before dimension ", dim, ", got ", x.shape());
    const Dims none(x.rank(), 0);
    const Value padded = pad(x.value(), 0, none, with(none, dim, (chunks - x.size(dim) % chunks) % chunks));
    const Dims rows = join(take(x.shape(), range(dim)), {chunks});
    parts.push_back(reshape(padded, join(rows, {padded.numel() / product(rows)})));
  }
  return concatenate(parts, dim + 1);
}

Output flip(Tensor x, const Dims& dims) {
  return {reverse(x.value(), dims.empty() ? dims : wrap_dims(dims, x.rank())), x.meta().dense_strides()};
}

Value rolled(Value x, int64_t dim, int64_t shift) {
  const int64_t length = x.size(dim);
  const int64_t moved = length == 0 ? 0 : (shift % length + length) % length;
  return concatenate({narrow(x, dim, length - moved, moved), narrow(x, dim, 0, length - moved)}, dim);
}

Output roll(Tensor x, const Dims& shifts, const Dims& dims) {
  TORCH_CHECK(!shifts.empty() && shifts.size() == std::max<size_t>(dims.size(), 1),
              "expected one shift for each dim, got ", shifts, " for ", dims);
  if (dims.empty()) return reshape(rolled(flatten(x.value()), 0, shifts[0]), x.shape());
  Value result = x.value();
  for (size_t i = 0; i < dims.size(); ++i)
    result = rolled(result, c10::maybe_wrap_dim(dims[i], x.rank(), /*wrap_scalar=*/false), shifts[i]);
  return {result, x.meta().same_format(x.shape())};
}

Output constant_pad(Tensor x, const Dims& amounts, Tensor value) {
  TORCH_CHECK(amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * x.rank(),
              "expected a pair of paddings for each of at most ", x.rank(), " dimensions, got ", amounts);
  Dims low(x.rank(), 0), high = low;
  for (int64_t i = 0; i < std::ssize(amounts) / 2; ++i) {
    const int64_t dim = x.rank() - 1 - i;
    low[dim] = amounts[2 * i];
    high[dim] = amounts[2 * i + 1];
    TORCH_CHECK(x.size(dim) + std::min<int64_t>(low[dim], 0) + std::min<int64_t>(high[dim], 0) >= 0,
                "expected negative padding of at most the size ", x.size(dim), ", got ", amounts);
  }
  const Value padded = pad(x.value(), value.checked(x.dtype()), low, high);
  const bool only_crops = std::ranges::all_of(amounts, [](int64_t amount) { return amount <= 0; });
  const TensorMeta cropped{x.dtype(), padded.shape(), x.meta().strides};
  return {padded, only_crops ? cropped.dense_strides() : x.meta().same_format(padded.shape())};
}

Value repeat(Tensor x, const Dims& counts) {
  TORCH_CHECK(std::ssize(counts) >= x.rank(), "expected at least ", x.rank(), " repeats, got ", counts);
  const Dims sizes = join(Dims(counts.size() - x.rank(), 1), x.shape());
  Dims interleaved, places, shape;
  for (int64_t dim = 0; dim < std::ssize(counts); ++dim) {
    TORCH_CHECK(counts[dim] >= 0, "expected no negative repeats, got ", counts);
    interleaved.append({counts[dim], sizes[dim]});
    places.push_back(2 * dim + 1);
    shape.push_back(counts[dim] * sizes[dim]);
  }
  return reshape(broadcast(reshape(x.value(), sizes), interleaved, places), shape);
}

template <Direction Kept>
Value triangle(Tensor x, Tensor diagonal) {
  const Value above = positions(x.shape(), x.rank() - 1) - positions(x.shape(), x.rank() - 2);
  const Value bound = clamp(diagonal.as(DType::Long), lowest(above.dtype()).toLong(), highest(above.dtype()).toLong());
  return select(compare(Kept, above, bound.to(above.dtype())), x.value(), 0);
}

const Family kFamily{[] {
  op("cat", cat).casts_to_out = true;
  op("_chunk_cat", chunk_cat).casts_to_out = true;
  op("flip", flip);
  op("roll", roll);
  op("constant_pad_nd", constant_pad);
  op("repeat", repeat);
  op("tril", triangle<Direction::LE>);
  op("triu", triangle<Direction::GE>);
}};

}  // namespace
}  // namespace torchtpu::lower
