// Chooses between our attention lowering and PyTorch's own composition of products and softmax.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "ir/type.h"

namespace at::native {
namespace {

// Whatever is unusual or wrong goes to PyTorch's form, which handles or reports it.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double dropout, bool causal, std::optional<double> /*scale*/, bool grouped) {
  const auto is_plain = [&](const Tensor& x) { return x.dim() == 4 && x.numel() > 0 && x.size(0) == query.size(0); };
  const bool fits = globalContext().userEnabledOverrideableSDP() && is_plain(query) && is_plain(key) &&
                    is_plain(value) && query.is_floating_point() && dropout >= 0 && dropout <= 1 &&
                    key.size(3) == query.size(3) && key.size(1) == value.size(1) && key.size(2) == value.size(2) &&
                    (grouped ? query.size(1) % key.size(1) == 0 : query.size(1) == key.size(1));
  const bool mask_fits = !mask || !mask->defined() ||
                         (fits && !causal && !mask->requires_grad() &&
                          is_expandable_to(mask->sizes(), {query.size(0), query.size(1), query.size(2), key.size(2)}));
  return static_cast<int64_t>(fits && mask_fits ? SDPBackend::overrideable : SDPBackend::math);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_fused_sdp_choice", TORCH_FN(choose_attention)); }

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)

}  // namespace at::native
