#include "device/step.h"

#include "device/access.h"
#include "device/scope.h"
#include "engine/trace.h"

namespace torchtpu::device {

std::vector<ir::Type> types_of(const std::vector<at::Tensor>& tensors) {
  std::vector<ir::Type> types;
  for (const at::Tensor& tensor : tensors) types.push_back(geometry_of(tensor).type());
  return types;
}

engine::ValueList values_of(const std::vector<at::Tensor>& tensors) {
  engine::ValueList values;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(is_tpu(tensor) && tensor.device() == tensors[0].device(),
                "Expected all tensors to be on the same tpu device, but found ", tensor.device());
    if (tensor.numel() > 0) values.push_back(read(tensor));
  }
  return values;
}

std::vector<at::Tensor> tensors_of(c10::DeviceIndex device, const std::vector<ir::Type>& types,
                                   const engine::ValueList& values) {
  std::vector<at::Tensor> tensors;
  const engine::ValuePtr* next = values.begin();
  for (const ir::Type& type : types) {
    tensors.push_back(new_tensor(device, lower::Geometry::contiguous(type), type.numel() > 0 ? *next++ : nullptr));
  }
  return tensors;
}

ir::FunctionPtr trace_step(const Step& step, c10::DeviceIndex device, const std::vector<ir::Type>& types) {
  engine::Trace recorder;
  engine::ValueList inputs;
  for (const ir::Type& type : types) {
    if (type.numel() > 0) inputs.push_back(recorder.placeholder(type, device));
  }
  ir::FunctionPtr function;
  try {
    run_with_plain_dispatch(
        [&] { function = recorder.finish(inputs, values_of(step(tensors_of(device, types, inputs)))); });
  } catch (const std::exception&) {
    if (!recorder.is_spoiled()) throw;
  }
  return function;
}

}  // namespace torchtpu::device
