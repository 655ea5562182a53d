// Chooses between our attention lowering and PyTorch's own composition of products and softmax.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include <algorithm>

#include "device/aten/transforms.h"

namespace at::native {
namespace {

// Whatever is unusual or wrong goes to PyTorch's math backend, which handles or reports it.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double dropout, bool causal, std::optional<double> /*scale*/, bool grouped) {
  // Under torch.compile the sizes may be symbols.
  const auto is_plain = [&](const Tensor& x) {
    return x.dim() == 4 && x.sym_numel() > 0 && x.sym_size(0) == query.sym_size(0);
  };
  // A script that asks `sdpa_kernel` for any of CUDA's fused backends wants ours.
  const Context& context = globalContext();
  const bool may_fuse = context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
                        context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP();
  const bool fits = may_fuse && is_plain(query) && is_plain(key) && is_plain(value) && query.is_floating_point() &&
                    dropout >= 0 && dropout <= 1 && key.sym_size(3) == query.sym_size(3) &&
                    key.sym_size(1) == value.sym_size(1) && key.sym_size(2) == value.sym_size(2) &&
                    (grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1));
  const auto spans_scores = [&](const Tensor& x) {
    const std::array shape{query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
    const auto expands = [](const c10::SymInt& from, const c10::SymInt& to) { return from == 1 || from == to; };
    return x.dim() <= 4 && std::equal(x.sym_sizes().rbegin(), x.sym_sizes().rend(), shape.rbegin(), expands);
  };
  // A mask and causality together are an error in the math backend, and allowed where the CPU has a fused kernel.
  const auto is_fused_on_cpu = [&] {
    return dropout == 0 && value.sym_size(3) == query.sym_size(3) && (mask->dim() == 2 || mask->dim() == 4);
  };
  const bool mask_fits = !mask || !mask->defined() ||
                         (fits && (!causal || is_fused_on_cpu()) &&
                          !torchtpu::device::requires_grad_at_any_level(*mask) && spans_scores(*mask));
  return static_cast<int64_t>(fits && mask_fits ? SDPBackend::overrideable : SDPBackend::math);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_fused_sdp_choice", TORCH_FN(choose_attention)); }

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)

}  // namespace at::native
