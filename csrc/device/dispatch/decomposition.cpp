#include "device/dispatch/decomposition.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "device/dispatch/tracing.h"
#include "device/runtime/scope.h"
#include "device/storage/access.h"
#include "device/storage/validity.h"

namespace torchtpu::device {
namespace {

using lower::TensorMeta;

thread_local std::vector<const Implementation*> decomposing;

std::vector<at::Tensor> decompose(const Implementation& implementation, const std::vector<c10::IValue>& stack) {
  decomposing.push_back(&implementation);
  const auto pop = c10::make_scope_exit([] { decomposing.pop_back(); });
  return implementation.decomposition(stack);
}

lower::Lowered trace(Tracing& tracing, const Implementation& implementation, const Arguments& arguments,
                     const lower::InferredMeta& inferred) {
  size_t operand = 0;
  std::vector<c10::IValue> stack;
  for (const c10::IValue* argument : arguments) {
    stack.push_back(map_tensors(*argument, [&](const at::Tensor& tensor) {
      const size_t index = operand++;
      return is_tpu(tensor) ? tracing.tracer_for(index, dense_meta_of(tensor)) : tensor;
    }));
  }

  lower::Lowered lowered;
  engine::ArrayList results;
  for (at::Tensor& output : decompose(implementation, stack)) {
    const size_t index = lowered.outputs.size();
    std::optional<TensorMeta>& meta = lowered.outputs.emplace_back();
    if (!output.defined()) continue;
    if (!is_tpu(output)) engine::Trace::forbid();
    meta = dense_meta_of(output);
    if (index < inferred.outputs.size() && inferred.outputs[index].sizes == meta->sizes) {
      meta = inferred.outputs[index];
    }
    if (output.numel() == 0) continue;
    results.push_back(read(output.scalar_type() == meta->dtype ? output : output.to(meta->dtype)));
  }

  engine::ArrayList inputs;
  for (const Tracer& tracer : tracing.tracers()) {
    if (tracer.tensor._version() > 0) engine::Trace::forbid();
    if (!tracing.is_used(tracer, results)) continue;
    lowered.inputs.push_back(tracer.operand);
    inputs.push_back(tracer.array);
  }
  lowered.function = tracing.trace().finish(inputs, results);
  return lowered;
}

}  // namespace

lower::Lowered trace_decomposition(const Implementation& implementation, const Arguments& arguments,
                                   const Signature& signature, const lower::InferredMeta& inferred) {
  lower::Lowered lowered;
  const auto body = [&](Tracing& tracing) { lowered = trace(tracing, implementation, arguments, inferred); };
  return Tracing::run(engine::Trace::Kind::Op, signature.device, body) ? lowered : lower::Lowered();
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
      output = new_tensor(output.device().index(), dense_meta_of(output),
                          output.numel() > 0 ? assertions.guard(read(output)) : nullptr);
  }
  return outputs;
}

bool is_decomposing(const Implementation& implementation) {
  return std::ranges::find(decomposing, &implementation) != decomposing.end();
}

}  // namespace torchtpu::device
