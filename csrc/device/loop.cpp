#include "device/loop.h"

#include "device/access.h"
#include "device/scope.h"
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

ir::FunctionPtr trace(const Step& step, const std::vector<at::Tensor>& state) {
  engine::Trace recorder;
  engine::ValueList inputs;
  for (const at::Tensor& tensor : state) {
    if (tensor.numel() > 0) inputs.push_back(recorder.placeholder(geometry_of(tensor).type(), tensor.device().index()));
  }
  try {
    return recorder.finish(inputs, values_of(step(tensors_like(state, inputs))));
  } catch (const std::exception&) {
    if (!recorder.is_spoiled()) throw;
    return nullptr;
  }
}

// A region cannot hold a check, so the loop carries whether each has failed and with which number, and ends if one has.
ir::Values loop(const ir::Function& condition, const ir::Function& body, const ir::Values& start, bool checks) {
  const std::vector<ir::Check> none;
  const std::vector<ir::Check>& carried = checks ? body.checks() : none;
  const auto count = std::ssize(start);
  ir::Values state = start;
  for (size_t i = 0; i < carried.size(); ++i) {
    state.insert(state.end(), {ir::constant(ir::DType::Bool, false), ir::constant(ir::DType::Long, 0)});
  }
  const auto goes_on = [&](const ir::Values& now) {
    const auto ignore = [](ir::Value, ir::Value, const ir::Check&) {};
    ir::Value holds = ir::Builder::current().call(condition, {now.begin(), now.begin() + count}, {}, ignore).at(0);
    for (size_t i = count; i < now.size(); i += 2) holds = holds & ~now[i];
    return holds;
  };
  state = ir::while_loop(state, goes_on, [&](const ir::Values& now) {
    ir::Values reports;
    const auto report = [&](ir::Value failed, ir::Value number, const ir::Check& /*check*/) {
      if (checks) reports.insert(reports.end(), {failed, number});
    };
    ir::Values next = ir::Builder::current().call(body, {now.begin(), now.begin() + count}, {}, report);
    next.insert(next.end(), reports.begin(), reports.end());
    return next;
  });
  for (size_t i = 0; i < carried.size(); ++i) ir::check(state[count + 2 * i], state[count + 2 * i + 1], carried[i]);
  state.resize(count);
  return state;
}

}  // namespace

std::vector<at::Tensor> while_loop(const Step& condition, const Step& body, const std::vector<at::Tensor>& state,
                                   bool checks) {
  const ir::FunctionPtr test = trace(condition, state);
  const ir::FunctionPtr step = trace(body, state);
  if (!test || !step || (checks && !test->checks().empty())) {
    engine::Trace::forbid();
    TORCH_CHECK(false, "this loop cannot be part of a program");
  }
  engine::Call call{.inputs = values_of(state), .site = {"while_loop", checks ? user_line() : nullptr}};
  std::vector<ir::Type> types;
  for (const engine::ValuePtr& input : call.inputs) types.push_back(input->type);
  call.function = ir::make_function(types, [&](const ir::Values& in) { return loop(*test, *step, in, checks); });
  return tensors_like(state, engine::record(state.at(0).device().index(), std::move(call)));
}

}  // namespace torchtpu::device
