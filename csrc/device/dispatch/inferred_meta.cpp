#include "device/dispatch/inferred_meta.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <c10/util/ScopeExit.h>

#include "device/runtime/scope.h"
#include "device/storage/access.h"

namespace torchtpu::device {
namespace {

thread_local const Implementation* probed = nullptr;

// The CPU's kernel on one element gives the dtypes and the errors. TensorIterator gives the shape and the strides.
lower::InferredMeta probe_pointwise(const Implementation& implementation, const Arguments& arguments) {
  const at::Tensor undefined;
  at::TensorIteratorConfig config;
  config.add_owned_output(undefined).check_all_same_dtype(false).check_all_same_device(false);
  at::native::ResultTypeState promotion;
  std::vector<c10::IValue> stack = to_stack(arguments);
  for (c10::IValue& argument : stack) {
    if (argument.isScalar()) promotion = at::native::update_result_type_state(argument.toScalar(), promotion);
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      config.add_owned_const_input(
          at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
      promotion = at::native::update_result_type_state(tensor, promotion);
      if (!is_tpu(tensor)) return tensor;
      return at::Tensor(at::detail::empty_cpu(ir::Dims(tensor.dim() > 0 ? 1 : 0, 1), tensor.scalar_type())).fill_(1);
    });
  }
  const at::TensorIterator iterator = config.declare_static_dtype_and_device(at::kFloat, at::kMeta).build();
  implementation.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);

  lower::InferredMeta inferred;
  for (const c10::IValue& output : stack) {
    inferred.outputs.push_back(meta_of(iterator.output()));
    inferred.outputs.back().dtype = output.toTensor().scalar_type();
  }
  const ir::DType inputs = at::native::result_type(promotion);
  const ir::DType result = inferred.outputs[0].dtype;
  inferred.common = result == at::kBool || ir::is_complex(inputs) ? inputs : result;
  return inferred;
}

// A structured op's generic kernel runs the CPU's shape function, makes the outputs, and calls the out= variant.
lower::InferredMeta probe_structured(const Implementation& implementation, const Arguments& arguments) {
  std::vector<c10::IValue> stack = to_stack(arguments);
  const Implementation* outer = std::exchange(probed, &implementation);
  const auto restore = c10::make_scope_exit([&] { probed = outer; });
  implementation.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  lower::InferredMeta inferred;
  for (const c10::IValue& output : stack) inferred.outputs.push_back(meta_of(output.toTensor()));
  return inferred;
}

}  // namespace

lower::InferredMeta infer_meta(const Implementation& implementation, const Arguments& arguments) {
  lower::InferredMeta inferred;
  if (!implementation.is_pointwise && !implementation.is_structured) return inferred;
  run_with_plain_dispatch([&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    inferred = (implementation.is_pointwise ? probe_pointwise : probe_structured)(implementation, arguments);
  });
  return inferred;
}

bool is_probing(const Implementation& implementation) { return probed == &implementation; }

}  // namespace torchtpu::device
