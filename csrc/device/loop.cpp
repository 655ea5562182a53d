#include "device/loop.h"

#include "device/access.h"
#include "engine/trace.h"
#include "ir/ops.h"

namespace torchtpu::device {
namespace {

using lower::Geometry;

// Tensors without elements have no values, and so no place in the loop's state.
engine::ValueList values_of(const std::vector<at::Tensor>& tensors) {
  engine::ValueList values;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(is_tpu(tensor), "expected a loop's state on the tpu device");
    if (tensor.numel() > 0) values.push_back(read(tensor));
  }
  return values;
}

std::vector<at::Tensor> tensors_like(const std::vector<at::Tensor>& models, const engine::ValueList& values) {
  std::vector<at::Tensor> tensors;
  const engine::ValuePtr* next = values.begin();
  for (const at::Tensor& model : models) {
    const Geometry geometry = Geometry::contiguous(geometry_of(model).type());
    tensors.push_back(new_tensor(model.device().index(), geometry, model.numel() > 0 ? *next++ : nullptr));
  }
  return tensors;
}

ir::Body trace(const Step& step, const std::vector<at::Tensor>& state) {
  engine::Trace recorder;
  engine::ValueList inputs;
  for (const at::Tensor& tensor : state) {
    if (tensor.numel() > 0) inputs.push_back(recorder.placeholder(geometry_of(tensor).type(), tensor.device().index()));
  }
  const ir::FunctionPtr function = recorder.finish(inputs, values_of(step(tensors_like(state, inputs))));
  return [function](const ir::Values& in) {
    return ir::Builder::current().call(*function, in, {}, [](ir::Value, ir::Value) {});
  };
}

}  // namespace

std::vector<at::Tensor> while_loop(const Step& condition, const Step& body, const std::vector<at::Tensor>& state) {
  const ir::Body test = trace(condition, state);
  const ir::Body step = trace(body, state);
  engine::Call call{.inputs = values_of(state), .site = {"while_loop"}};
  std::vector<ir::Type> types;
  for (const engine::ValuePtr& input : call.inputs) types.push_back(input->type);
  call.function = ir::make_function(types, [&](const ir::Values& in) {
    return ir::while_loop(in, [&](const ir::Values& now) { return test(now).at(0); }, step);
  });
  return tensors_like(state, engine::record(state.at(0).device().index(), std::move(call)));
}

}  // namespace torchtpu::device
