#include "device/graph.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "device/access.h"
#include "device/call.h"
#include "device/scope.h"
#include "engine/queue.h"
#include "engine/trace.h"
#include "ir/ops.h"
#include "ir/printer.h"

namespace torchtpu::device {
namespace {

using lower::SlotSource;

constexpr size_t kWorthItsOwnLaunch = 128;  // In primitives.

struct StandIn {
  size_t operand;
  bool is_on_host;
  at::Tensor tensor;
  engine::ValuePtr value;
};

Traced trace(engine::Trace& recorder, Replay replay, const Arguments& arguments, c10::DeviceIndex device) {
  std::vector<StandIn> stand_ins;
  size_t operand = 0;
  std::vector<c10::IValue> stack;
  for (const c10::IValue* argument : arguments) {
    stack.push_back(map_tensors(*argument, [&](const at::Tensor& tensor) {
      const size_t index = operand++;
      if (tensor.numel() == 0) return new_tensor(device, dense_geometry_of(tensor));
      if (!is_tpu(tensor) && tensor.is_complex()) engine::Trace::forbid();
      const engine::ValuePtr value = recorder.placeholder(geometry_of(tensor).type(), device);
      return stand_ins.emplace_back(index, !is_tpu(tensor), new_tensor(device, dense_geometry_of(tensor), value), value)
          .tensor;
    }));
  }

  lower::Lowered lowered;
  engine::ValueList results;
  for (const at::Tensor& output : replay(stack)) {
    if (!is_tpu(output) || output.device().index() != device || output.layout() != at::kStrided)
      engine::Trace::forbid();
    lowered.outputs.emplace_back(dense_geometry_of(output));
    if (output.numel() > 0) results.push_back(read(output));
  }
  for (const StandIn& stand_in : stand_ins) {
    engine::ValuePtr now = read(stand_in.tensor);
    if (now == stand_in.value) continue;
    if (stand_in.is_on_host || now->type != stand_in.value->type) engine::Trace::forbid();
    lowered.assigned.push_back(stand_in.operand);
    results.push_back(std::move(now));
  }

  engine::ValueList inputs;
  engine::ValueList scalars;
  for (const StandIn& stand_in : stand_ins) {
    if (!recorder.reads(*stand_in.value) && std::ranges::find(results, stand_in.value) == results.end()) continue;
    (stand_in.is_on_host ? scalars : inputs).push_back(stand_in.value);
    if (stand_in.is_on_host) {
      lowered.slots.push_back({SlotSource::Kind::Real, stand_in.operand});
    } else {
      lowered.inputs.push_back(stand_in.operand);
    }
  }
  lowered.function = recorder.finish(inputs, results, scalars);
  while (lowered.slots.size() < lowered.function->slots().size()) {
    lowered.slots.push_back({SlotSource::Kind::Seed});
    lowered.slots.push_back({SlotSource::Kind::Offset});
  }
  return {std::move(lowered), recorder.routine(inputs, results, scalars)};
}

}  // namespace

Traced trace_graph(Replay replay, const Arguments& arguments, const Signature& signature) {
  const auto restore = c10::make_scope_exit([outer = engine::setting()] { engine::setting() = outer; });
  engine::setting() = {};
  Traced graph;
  engine::Trace recorder(engine::Trace::Kind::Graph);
  try {
    run_with_plain_dispatch([&] { graph = trace(recorder, replay, arguments, signature.device); });
  } catch (const std::exception&) {
    if (!recorder.is_spoiled()) throw;
  }
  return recorder.is_spoiled() ? Traced() : graph;
}

std::vector<at::Tensor> run_graph(const Traced& graph, const Signature& signature, bool is_forward) {
  const lower::Lowered& lowered = graph.lowered;
  // AOTAutograd runs a forward graph with gradients switched off.
  const c10::AutoGradMode gradients(is_forward);
  std::vector<at::Tensor> outputs;
  run_as_op(signature.device, is_forward, [&] {
    // A decoder that updates its cache sits among ops on growing ids, whose shapes must not have it compiled again.
    if (!is_forward && !lowered.assigned.empty() && lowered.function->nodes().size() >= kWorthItsOwnLaunch) {
      engine::Queue::of(signature.device).isolate_op();
    }
    outputs = call_for_tensors(lowered, signature, "compiled graph", graph.routine.get());
  });
  return outputs;
}

std::optional<std::string> print_graph(const Traced& graph, const Signature& signature) {
  const lower::Lowered& lowered = graph.lowered;
  if (!lowered.function || graph.routine || !lowered.slots.empty() || !lowered.assigned.empty()) return std::nullopt;
  std::vector<ir::Type> types;
  for (const c10::IValue* operand : signature.operands) types.push_back(geometry_of(operand->toTensor()).type());
  const ir::FunctionPtr function = ir::make_function(types, [&](const ir::Values& operands) {
    ir::Values inputs;
    for (const size_t operand : lowered.inputs) inputs.push_back(operands[operand]);
    const ir::Values computed =
        ir::Builder::current().call(*lowered.function, inputs, {}, [](ir::Value, ir::Value, const ir::Check&) {});
    ir::Values results;
    auto next = computed.begin();
    for (const std::optional<lower::Geometry>& output : lowered.outputs) {
      if (output) results.push_back(output->numel() > 0 ? *next++ : ir::full(output->type(), 0));
    }
    return results;
  });
  return ir::Module(*function).text();
}

}  // namespace torchtpu::device
