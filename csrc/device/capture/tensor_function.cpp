#include "device/capture/tensor_function.h"

#include "device/dispatch/tracing.h"
#include "device/storage/access.h"

namespace torchtpu::device {

std::vector<ir::Type> types_of(const std::vector<at::Tensor>& tensors) {
  std::vector<ir::Type> types;
  for (const at::Tensor& tensor : tensors) types.push_back(meta_of(tensor).type());
  return types;
}

engine::ArrayList arrays_of(const std::vector<at::Tensor>& tensors) {
  engine::ArrayList arrays;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(is_tpu(tensor) && tensor.device() == tensors[0].device(),
                "Expected all tensors to be on the same tpu device, but found ", tensor.device());
    if (tensor.numel() > 0) arrays.push_back(read(tensor));
  }
  return arrays;
}

std::vector<at::Tensor> tensors_of(c10::DeviceIndex device, const std::vector<ir::Type>& types,
                                   const engine::ArrayList& arrays) {
  std::vector<at::Tensor> tensors;
  const engine::ArrayPtr* next = arrays.begin();
  for (const ir::Type& type : types) {
    tensors.push_back(new_tensor(device, lower::TensorMeta::contiguous(type), type.numel() > 0 ? *next++ : nullptr));
  }
  return tensors;
}

ir::FunctionPtr trace_function(const TensorFunction& code, c10::DeviceIndex device,
                               const std::vector<ir::Type>& types) {
  ir::FunctionPtr function;
  const auto body = [&](Tracing& tracing) {
    std::vector<at::Tensor> tensors;
    for (const ir::Type& type : types) {
      tensors.push_back(tracing.tracer_for(tensors.size(), lower::TensorMeta::contiguous(type)));
    }
    engine::ArrayList inputs;
    for (const Tracer& tracer : tracing.tracers()) inputs.push_back(tracer.array);
    function = tracing.trace().finish(inputs, arrays_of(code(tensors)));
  };
  return Tracing::run(engine::Trace::Kind::Op, device, body) ? function : nullptr;
}

}  // namespace torchtpu::device
