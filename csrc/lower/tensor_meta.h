// A tensor's metadata, and PyTorch's rules for strides.
#pragma once

#include <c10/core/MemoryFormat.h>

#include "ir/hash.h"
#include "ir/type.h"

namespace torchtpu::lower {

struct TensorMeta {
  ir::DType dtype = ir::DType::Undefined;
  ir::Dims sizes;
  ir::Dims strides;

  static TensorMeta contiguous(const ir::Type& type);

  ir::Type type() const { return {dtype, sizes}; }
  int64_t numel() const { return ir::product(sizes); }
  int64_t bytes() const { return numel() * ir::item_size(dtype); }

  // The bytes from the first element to the end of the last.
  int64_t span() const;

  // The dimensions, outermost in memory first.
  ir::Dims memory_order() const;

  // Whether both put the same elements at the same offsets. The stride of a dimension of size 1 does not matter.
  bool matches(const TensorMeta& other) const;
  bool is_row_major() const;

  // Strides for `shape` that are channels-last if these are, and else contiguous.
  ir::Dims same_format(const ir::Dims& shape) const;
  bool is_channels_last() const;

  // Strides without gaps or overlaps, in the order of these.
  ir::Dims dense_strides() const;

  void add_to(ir::Hash& hash) const { hash.add(dtype).add(sizes).add(strides); }
};

// Dense strides for `shape` whose dimensions lie in memory in `order`, outermost first.
ir::Dims strides_in_order(const ir::Dims& shape, const ir::Dims& order);

}  // namespace torchtpu::lower
