#include "device/capture/loop.h"

#include "device/runtime/scope.h"
#include "engine/calls/trace.h"
#include "engine/engine.h"
#include "ir/ops.h"

namespace torchtpu::device {
namespace {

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

std::vector<at::Tensor> while_loop(const TensorFunction& condition, const TensorFunction& body,
                                   const std::vector<at::Tensor>& state, bool checks) {
  const c10::DeviceIndex device = state.at(0).device().index();
  const ir::FunctionPtr condition_function = trace_function(condition, device, types_of(state));
  const ir::FunctionPtr body_function = trace_function(body, device, types_of(state));
  if (!condition_function || !body_function || (checks && !condition_function->checks().empty())) {
    engine::Trace::forbid();
    TORCH_CHECK(false, "this loop cannot be part of a program");
  }
  engine::Call call{.inputs = arrays_of(state), .site = {"while_loop"}};
  std::vector<ir::Type> types;
  for (const engine::ArrayPtr& input : call.inputs) types.push_back(input->type);
  call.function = ir::make_function(
      types, [&](const ir::Values& in) { return loop(*condition_function, *body_function, in, checks); });
  engine::ArrayList results;
  run_as_op(device, false, [&] { results = engine::record(device, std::move(call)); });
  return tensors_of(device, types_of(state), results);
}

}  // namespace torchtpu::device
