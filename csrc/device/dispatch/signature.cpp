#include "device/dispatch/signature.h"

#include <ATen/ops/_local_scalar_dense_native.h>
#include <c10/core/DefaultDtype.h>

#include <bit>

#include "device/runtime/guard.h"
#include "device/storage/access.h"
#include "engine/base/settings.h"
#include "ir/kernels.h"

namespace torchtpu::device {
namespace {

enum class Kind : uint8_t { None, DeviceTensor, HostTensor, Data, Constant, List, Text };

// The settings that a lowering or a decomposition may read, in one word.
uint64_t settings(Precisions precisions) {
  return static_cast<uint64_t>(engine::targets_tpu.load(std::memory_order_relaxed)) << 24 |
         static_cast<uint64_t>(ir::uses_kernels.load(std::memory_order_relaxed)) << 16 |
         static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()) << 8 |
         static_cast<uint64_t>(precisions.convolution) << 4 | static_cast<uint64_t>(precisions.matmul);
}

// Type promotion ranks a wrapped number below a tensor.
uint64_t kind_of(Kind kind, const at::Tensor& tensor) {
  return static_cast<uint64_t>(tensor.unsafeGetTensorImpl()->is_wrapped_number()) << 16 |
         static_cast<uint64_t>(tensor.scalar_type()) << 8 | static_cast<uint64_t>(kind);
}

}  // namespace

Signature::Signature(const Implementation& implementation, const Arguments& arguments)
    : precisions(implementation.is_pointwise ? Precisions() : current_precisions()),
      name_(implementation.name.c_str()),
      takes_host_tensors_as_data_(implementation.rule != nullptr) {
  hash.add(reinterpret_cast<uintptr_t>(&implementation)).add(settings(precisions));
  for (size_t i = 0; i < arguments.size(); ++i)
    add(*arguments[i], implementation.rule && implementation.rule->is_operand[i]);
  if (implementation.rule && implementation.rule->paddings) {
    const lower::Paddings paddings(ir::Dims(arguments[*implementation.rule->paddings]->toDimVector()));
    hash.add(paddings.totals).add(paddings.only_crops);
  }
  if (device < 0) device = current_device();
}

Signature::Signature(const Arguments& arguments)
    : precisions(current_precisions()), name_("a compiled graph"), takes_host_tensors_as_data_(true) {
  hash.add(settings(precisions));
  for (const c10::IValue* argument : arguments) add(*argument, false);
  if (device < 0) device = current_device();
  hash.add(device);
}

void Signature::add(const c10::IValue& value, bool as_operand) {
  if (value.isTensor() && value.toTensor().defined()) {
    add_tensor(value);
  } else if (value.isScalar() && as_operand) {
    hash.add(Kind::Data).add(value.toScalar().type()).add(value.isInt() && value.toInt() == 1);
    operands.push_back(&value);
  } else if (value.isScalar()) {
    add_number(value.toScalar());
  } else if (value.isList()) {
    hash.add(Kind::List).add(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) add(item, as_operand);
  } else if (value.isString()) {
    hash.add(Kind::Text).add(value.toStringView());
  } else {
    hash.add(Kind::None);
    if (value.isGenerator()) generator = value.toGenerator();
    if (value.isDevice() && device < 0) device = index_of(value.toDevice());
  }
}

void Signature::add_tensor(const c10::IValue& value) {
  const at::Tensor& tensor = value.toTensor();
  operands.push_back(&value);
  if (is_tpu(tensor) && (device < 0 || device == tensor.device().index())) {
    device = tensor.device().index();
    tracks_gradient = tracks_gradient || tensor.requires_grad();
    hash.add(kind_of(Kind::DeviceTensor, tensor)).add(tensor.sizes()).add(tensor.strides());
    return;
  }
  TORCH_CHECK(tensor.is_cpu() && tensor.dim() == 0, name_,
              "(): Expected all tensors to be on the same device, but found at least two devices, ",
              device < 0 ? "tpu" : c10::str("tpu:", int{device}), " and ", tensor.device());
  hash.add(kind_of(Kind::HostTensor, tensor));
  // A decomposition may branch on the value.
  if (!takes_host_tensors_as_data_) add_number(host_number(value));
}

void Signature::add_number(const c10::Scalar& number) {
  hash.add(Kind::Constant).add(number.type());
  if (number.isIntegral(/*includeBool=*/true)) {
    hash.add(number.type() == at::kUInt64 ? number.toUInt64() : static_cast<uint64_t>(number.toLong()));
  } else {
    const c10::complex<double> parts = number.toComplexDouble();
    hash.add(std::bit_cast<uint64_t>(parts.real())).add(std::bit_cast<uint64_t>(parts.imag()));
  }
}

c10::Scalar host_number(const c10::IValue& operand) {
  if (!operand.isTensor()) return operand.toScalar();
  const at::Tensor& tensor = operand.toTensor();
  return at::native::_local_scalar_dense_cpu(tensor.is_conj() || tensor.is_neg() ? tensor.clone() : tensor);
}

}  // namespace torchtpu::device
