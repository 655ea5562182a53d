#include "device/aten/transforms.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <span>

#include "device/storage/access.h"

namespace torchtpu::device {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr int64_t kTransformed = 1;
constexpr int64_t kRequiresGrad = 2;

// The headers of torch.func cannot be included, so an op finds these out as it passes down through each level.
int64_t traits_of(const at::Tensor& tensor) {
  static const auto traits =
      c10::Dispatcher::singleton().findSchemaOrThrow("torchtpu::traits", "").typed<int64_t(const at::Tensor&)>();
  if (!tensor.defined()) return 0;
  // Autograd's `is_grads_batched` has a vmap of its own, with that key.
  const bool is_transformed = tensor._fw_grad(/*level=*/0).defined() || tensor.key_set().has(DispatchKey::Batched);
  const int64_t own = (is_transformed ? kTransformed : 0) | (tensor.requires_grad() ? kRequiresGrad : 0);
  if (!tensor.key_set().has(DispatchKey::FuncTorchGradWrapper) ||
      !c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerBackMode))
    return own;
  return own | traits.redispatch(DispatchKeySet(DispatchKey::FuncTorchDynamicLayerBackMode), tensor);
}

TORCH_LIBRARY_FRAGMENT(torchtpu, m) {
  m.def("traits(Tensor x) -> int");
  m.impl("traits", DispatchKey::CompositeImplicitAutograd, TORCH_FN(traits_of));
  // A vmap counts even if it has not batched this tensor, since it has a say in random numbers.
  m.impl("traits", DispatchKey::FuncTorchVmapMode,
         [](const at::Tensor& /*tensor*/) -> int64_t { return kTransformed; });
}

bool is_transformed(const c10::IValue& argument) {
  return argument.isTensor() && (traits_of(argument.toTensor()) & kTransformed) != 0;
}

std::span<const c10::IValue> arguments_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

// The outermost level must choose for all: once it has recorded the fused op, its backward op is sure to follow.
struct AtAutograd final : c10::OperatorKernel {
  AtAutograd(c10::KernelFunction composite, std::optional<c10::KernelFunction> fused)
      : composite(std::move(composite)), fused(std::move(fused)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) const {
    if (std::ranges::any_of(arguments_of(op, *stack), is_transformed)) return composite.callBoxed(op, keys, stack);
    fused ? fused->callBoxed(op, keys, stack) : op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
  }

  c10::KernelFunction composite;
  std::optional<c10::KernelFunction> fused;
};

// This key is shared by all devices.
struct AtVmap final : c10::OperatorKernel {
  explicit AtVmap(c10::KernelFunction composite) : composite(std::move(composite)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) const {
    const auto is_ours = [](const c10::IValue& argument) { return argument.isTensor() && is_tpu(argument.toTensor()); };
    if (std::ranges::any_of(arguments_of(op, *stack), is_ours)) return composite.callBoxed(op, keys, stack);
    op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::FuncTorchVmapMode), stack);
  }

  c10::KernelFunction composite;
};

template <class Kernel, class... Parts>
void install(const char* name, DispatchKey key, Parts... parts) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  library.impl(name, torch::dispatch(
                         key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(parts)...))));
}

}  // namespace

bool requires_grad_at_any_level(const at::Tensor& tensor) { return (traits_of(tensor) & kRequiresGrad) != 0; }

void register_composite(const char* name, c10::KernelFunction composite, std::optional<c10::KernelFunction> autograd) {
  install<AtAutograd>(name, DispatchKey::AutogradPrivateUse1, composite, std::move(autograd));
  register_composite_for_vmap(name, std::move(composite));
}

void register_composite_for_vmap(const char* name, c10::KernelFunction composite) {
  install<AtVmap>(name, DispatchKey::FuncTorchVmapMode, std::move(composite));
}

}  // namespace torchtpu::device
