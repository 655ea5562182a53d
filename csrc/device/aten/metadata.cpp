// The ops that touch only a tensor's metadata and storage: making, viewing, resizing and rebinding.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "device/runtime/guard.h"
#include "device/storage/access.h"
#include "device/storage/allocator.h"

namespace torchtpu::device {
namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> layout, optional<at::Device> device, optional<bool> pinned) {
  TORCH_CHECK(layout.value_or(at::kStrided) == at::kStrided, "expected the strided layout on the tpu device");
  TORCH_CHECK(!pinned.value_or(false), "only CPU tensors can be pinned");
  at::detail::check_size_nonnegative(sizes);
  at::detail::computeStorageNbytes(sizes, strides,
                                   c10::elementSize(c10::dtype_or_default(dtype)));  // Raises on overflow.
  return new_tensor(index_of(device), {c10::dtype_or_default(dtype), ir::Dims(sizes), ir::Dims(strides)});
}

ir::Dims strides_for(IntArrayRef sizes, optional<at::MemoryFormat> requested) {
  const at::MemoryFormat format = requested.value_or(at::MemoryFormat::Contiguous);
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "unsupported memory format ", format);
  at::detail::check_size_nonnegative(sizes);
  if (format == at::MemoryFormat::Contiguous)
    return lower::strides_in_order(ir::Dims(sizes), ir::range(std::ssize(sizes)));
  const bool is_2d = format == at::MemoryFormat::ChannelsLast;
  TORCH_CHECK(sizes.size() == (is_2d ? 4 : 5), "required rank ", is_2d ? 4 : 5, " tensor to use ", format, " format");
  return ir::Dims(is_2d ? c10::get_channels_last_strides_2d(sizes) : c10::get_channels_last_strides_3d(sizes));
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pinned, optional<at::MemoryFormat> format) {
  return empty_strided(sizes, strides_for(sizes, format), dtype, layout, device, pinned);
}

// PyTorch's ZeroTensor: a zero tangent or gradient that has no memory.
Tensor zero_tensor(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
                   optional<at::Device> device, optional<bool> /*pinned*/) {
  const c10::DispatchKeySet keys({c10::DispatchKey::PrivateUse1, c10::DispatchKey::ZeroTensor});
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(new_storage(index_of(device), 0), keys,
                                                           c10::scalarTypeToTypeMeta(c10::dtype_or_default(dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  tensor.storage().set_nbytes(tensor.nbytes());
  return tensor;
}

void reshape_in_storage(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, int64_t offset) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), static_cast<int64_t>(bytes));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  if (sizes != tensor.sizes() || format)
    reshape_in_storage(tensor, sizes, strides_for(sizes, format), tensor.storage_offset());
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): resize_ has this signature.
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  at::native::checkSetStorage(tensor, std::move(storage), offset, sizes, strides);
  reshape_in_storage(tensor, sizes, strides.data() ? ir::Dims(strides) : strides_for(sizes, {}), offset);
  return tensor;
}

Tensor& set_empty(Tensor& tensor) { return set_storage(tensor, new_storage(tensor.device().index(), 0), 0, {0}, {}); }

Tensor pairs_as_complex(const Tensor& pairs) {
  if (pairs.scalar_type() == at::kDouble) expect_supported(at::kComplexDouble);
  return at::native::view_as_complex(pairs);
}

// Arrays are immutable, so a storage that shares another's is copied on write already.
Tensor lazy_clone(const Tensor& tensor) {
  Tensor clone = new_tensor(tensor.device().index(), {tensor.scalar_type(), {0}, {1}});
  clone.unsafeGetTensorImpl()->set_storage_keep_dtype(copy_storage(tensor.storage()));
  clone.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return clone;
}

// With this, `parameter.data = moved` is allowed, so Module.to keeps each Parameter object, and with it tied weights
// and the optimizer's references. Both kinds of tensor are a plain TensorImpl.
bool can_take_data(const Tensor& tensor, const Tensor& data) {
  // PyTorch would give a compressed sparse tensor the new device and shape, but leave it its old indices and values.
  if (tensor.key_set().has(c10::DispatchKey::SparseCsr)) return false;
  const auto is_plain = [](const Tensor& t) {
    return (t.is_cpu() || is_tpu(t)) && t.key_set().has(c10::DispatchKey::Dense) &&
           !t.key_set().has(c10::DispatchKey::Python);
  };
  return (is_plain(tensor) && is_plain(data)) ||
         tensor.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(data.key_set());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  m.impl("resize_", TORCH_FN(resize));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(pairs_as_complex));
  m.impl("record_stream", [](Tensor& /*tensor*/, at::Stream /*stream*/) {});
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data));
}

}  // namespace
}  // namespace torchtpu::device
