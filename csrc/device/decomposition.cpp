#include "device/decomposition.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "device/access.h"
#include "device/scope.h"
#include "device/validity.h"
#include "engine/trace.h"

namespace torchtpu::device {
namespace {

using lower::Geometry;

thread_local std::vector<const Implementation*> decomposing;

std::vector<at::Tensor> decompose(const Implementation& implementation, const std::vector<c10::IValue>& stack) {
  decomposing.push_back(&implementation);
  const auto pop = c10::make_scope_exit([] { decomposing.pop_back(); });
  return implementation.decomposition(stack);
}

struct Placeholder {
  size_t operand;
  at::Tensor tensor;
  engine::ValuePtr value;
};

lower::Lowered trace(engine::Trace& recorder, const Implementation& implementation, const Arguments& arguments,
                     c10::DeviceIndex device, const lower::Expectation& expectation) {
  std::vector<Placeholder> placeholders;
  size_t operand = 0;
  std::vector<c10::IValue> stack;
  for (const c10::IValue* argument : arguments) {
    stack.push_back(map_tensors(*argument, [&](const at::Tensor& tensor) {
      const size_t index = operand++;
      if (!is_tpu(tensor)) return tensor;
      if (tensor.numel() == 0) return new_tensor(device, dense_geometry_of(tensor));
      const engine::ValuePtr value = recorder.placeholder(geometry_of(tensor).type(), device);
      return placeholders.emplace_back(index, new_tensor(device, dense_geometry_of(tensor), value), value).tensor;
    }));
  }

  lower::Lowered lowered;
  engine::ValueList results;
  for (at::Tensor& output : decompose(implementation, stack)) {
    const size_t index = lowered.outputs.size();
    std::optional<Geometry>& geometry = lowered.outputs.emplace_back();
    if (!output.defined()) continue;
    if (!is_tpu(output)) engine::Trace::forbid();
    geometry = dense_geometry_of(output);
    if (index < expectation.outputs.size() && expectation.outputs[index].sizes == geometry->sizes) {
      geometry = expectation.outputs[index];
    }
    if (output.numel() == 0) continue;
    results.push_back(read(output.scalar_type() == geometry->dtype ? output : output.to(geometry->dtype)));
  }

  engine::ValueList inputs;
  for (const Placeholder& placeholder : placeholders) {
    if (placeholder.tensor._version() > 0) engine::Trace::forbid();
    if (!recorder.reads(*placeholder.value) && std::ranges::find(results, placeholder.value) == results.end()) continue;
    lowered.inputs.push_back(placeholder.operand);
    inputs.push_back(placeholder.value);
  }
  lowered.function = recorder.finish(inputs, results);
  return lowered;
}

}  // namespace

lower::Lowered trace_decomposition(const Implementation& implementation, const Arguments& arguments,
                                   const Signature& signature, const lower::Expectation& expectation) {
  lower::Lowered lowered;
  engine::Trace recorder;
  try {
    run_with_plain_dispatch(
        [&] { lowered = trace(recorder, implementation, arguments, signature.device, expectation); });
  } catch (const std::exception&) {
    if (!recorder.is_spoiled()) throw;
  }
  return recorder.is_spoiled() ? lower::Lowered() : lowered;
}

std::vector<at::Tensor> run_decomposition(const Implementation& implementation, const Arguments& arguments) {
  std::vector<at::Tensor> outputs;
  Assertions assertions(implementation.name.c_str());
  run_with_plain_dispatch([&] {
    // Aliases that autograd does not know: the op's own formula applies, not those of its parts.
    std::vector<c10::IValue> stack;
    for (const c10::IValue* argument : arguments) {
      stack.push_back(map_tensors(*argument, [](const at::Tensor& tensor) {
        if (!is_tpu(tensor)) return tensor;
        at::Tensor alias = new_tensor(tensor.device().index(), {tensor.scalar_type(), {0}, {1}});
        alias.unsafeGetTensorImpl()->set_storage_keep_dtype(tensor.storage());
        alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
        alias._set_conj(tensor.is_conj());
        alias._set_neg(tensor.is_neg());
        return alias;
      }));
    }
    outputs = decompose(implementation, stack);
  });
  for (at::Tensor& output : outputs) {
    if (is_tpu(output))
      output = new_tensor(output.device().index(), dense_geometry_of(output),
                          output.numel() > 0 ? assertions.guard(read(output)) : nullptr);
  }
  return outputs;
}

bool is_decomposing(const Implementation& implementation) {
  return std::ranges::find(decomposing, &implementation) != decomposing.end();
}

}  // namespace torchtpu::device
