#include "device/storage/access.h"

#include "device/storage/allocator.h"
#include "device/storage/memo.h"
#include "device/storage/sent.h"
#include "engine/base/settings.h"
#include "ir/long_rows.h"
#include "ir/ops.h"

namespace torchtpu::device {
namespace {

// `array` as `type`, conjugated and negated if `tensor` is.
engine::ArrayPtr adapt(engine::ArrayPtr array, const ir::Type& type, const at::TensorBase& tensor) {
  const bool conjugate = tensor.is_conj();
  const bool negate = tensor.is_neg();
  if (array->type == type && !conjugate && !negate) return array;
  const ir::Type source = array->type;
  const auto make = [&] {
    return ir::make_function({source}, [&](const ir::Values& in) {
      ir::Value x = in[0].to(type.dtype);
      if (conjugate) x = complex(real(x), -imag(x));
      return ir::Values{broadcast(negate ? -x : x, type.shape)};
    });
  };
  const ir::Hash key =
      ir::Hash().add(source.dtype).add(source.shape).add(type.dtype).add(type.shape).add(conjugate).add(negate);
  return call_helper(tensor.device().index(), "copy", key, make, {std::move(array)});
}

bool is_long_rows_of_flat_tensor(const at::TensorBase& tensor) {
  return tensor.dim() == 2 && tensor.size(1) >= ir::kLongRow && tensor.is_contiguous() && tensor.is_view() &&
         tensor._base().dim() == 1;
}

engine::ArrayPtr flatten(engine::ArrayPtr array) {
  const ir::Type type = array->type;
  const c10::DeviceIndex device = array->device;
  const auto make = [&] {
    return ir::make_function({type}, [&](const ir::Values& in) { return ir::Values{reshape(in[0], {type.numel()})}; });
  };
  return call_helper(device, "flatten", ir::Hash().add(type.dtype).add(type.shape), make, {std::move(array)});
}

engine::ArrayPtr zeros(c10::DeviceIndex device, const ir::Type& type) {
  const auto make = [&] {
    return ir::make_function({}, [&](const ir::Values& /*in*/) { return ir::Values{ir::full(type, 0)}; });
  };
  return call_helper(device, "zeros", ir::Hash().add(type.dtype).add(type.shape), make, {});
}

}  // namespace

lower::TensorMeta meta_of(const at::TensorBase& tensor) {
  return {tensor.scalar_type(), ir::Dims(tensor.sizes()), ir::Dims(tensor.strides())};
}

lower::TensorMeta dense_meta_of(const at::TensorBase& tensor) {
  lower::TensorMeta meta = meta_of(tensor);
  meta.strides = meta.dense_strides();
  return meta;
}

void expect_supported(ir::DType dtype) {
  TORCH_CHECK_TYPE(!ir::element_name(dtype).empty(), "the tpu device does not support ", dtype,
                   "; keep such tensors on the CPU, or convert them first");
  // Python's operators would replace the message of a TypeError.
  TORCH_CHECK_NOT_IMPLEMENTED(
      dtype != at::kComplexDouble || !engine::targets_tpu,
      "a TPU does not support complex128; use complex64, with float32 for its parts, or keep such tensors "
      "on the CPU");
}

at::Tensor new_tensor(c10::DeviceIndex device, const lower::TensorMeta& meta, engine::ArrayPtr array) {
  c10::Storage storage = new_storage(device, meta.span());  // It starts the plugin, which tells if this is a TPU.
  expect_supported(meta.dtype);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(meta.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes, meta.strides);
  if (tensor.numel() == 0) return tensor;
  StorageState& state = *locate(tensor.storage()).state;
  if (array && tensor.is_non_overlapping_and_dense()) {
    state.initialize(meta, std::move(array));
  } else if (array) {
    state.write({meta, 0}, /*is_dense=*/false, std::move(array));
  } else if (tensor.is_non_overlapping_and_dense()) {
    state.prefer(meta);
  }
  return tensor;
}

Located locate(const at::TensorBase& tensor) {
  if (tensor.scalar_type() == at::kComplexDouble) expect_supported(at::kComplexDouble);  // A view can have that type.
  View view{meta_of(tensor), tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize())};
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(std::cmp_less_equal(view.end(), storage.nbytes()), "expected a storage of at least ", view.end(),
              " bytes under a tensor of shape ", tensor.sizes(), ", got one of ", storage.nbytes());
  const StorageOffset found = locate(storage);
  view.start += found.offset;
  return {*found.state, std::move(view)};
}

engine::ArrayPtr read(const at::TensorBase& tensor) {
  if (StorageState* own = own_state(tensor.storage())) {
    if (engine::ArrayPtr whole = own->read_whole(*tensor.unsafeGetTensorImpl())) return whole;
  }
  // Autograd's zeros have no storage, and a compiled graph gets them with no dispatcher to fill them in.
  if (tensor._is_zerotensor()) return zeros(tensor.device().index(), meta_of(tensor).type());
  const auto [state, view] = locate(tensor);
  engine::ArrayPtr array = state.read(view);
  return tensor.is_conj() || tensor.is_neg() ? adapt(std::move(array), view.meta.type(), tensor) : array;
}

void write(const at::TensorBase& tensor, engine::ArrayPtr array) {
  warn_if_sent(tensor.storage());
  StorageState* own = own_state(tensor.storage());
  if (own && own->write_whole(*tensor.unsafeGetTensorImpl(), array)) return;
  auto [state, view] = locate(tensor);
  array = adapt(std::move(array), view.meta.type(), tensor);
  if (is_long_rows_of_flat_tensor(tensor)) {
    array = flatten(std::move(array));
    view.meta = lower::TensorMeta::contiguous(array->type);
  }
  state.write(view, tensor.is_non_overlapping_and_dense(), std::move(array));
}

}  // namespace torchtpu::device
