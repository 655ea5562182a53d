#include "device/aten/adam.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

namespace torchtpu::device {
namespace {

bool has_keys_of(const at::Tensor& tensor, c10::DispatchKey key) {
  const c10::BackendComponent backend = c10::toBackendComponent(key);
  return tensor.key_set() == (c10::DispatchKeySet(key) | c10::getAutogradRelatedKeySetFromBackend(backend) |
                              c10::getAutocastRelatedKeySetFromBackend(backend));
}

bool is_plain(const at::Tensor& tensor, const at::Tensor& parameter) {
  return has_keys_of(tensor, c10::DispatchKey::PrivateUse1) && tensor.dtype() == parameter.dtype() &&
         tensor.sizes() == parameter.sizes() && tensor.device() == parameter.device() &&
         tensor.is_non_overlapping_and_dense() && !tensor._fw_grad(/*level=*/0).defined();
}

bool is_plain_count(const at::Tensor& count) {
  return has_keys_of(count, c10::DispatchKey::CPU) && count.scalar_type() == at::kFloat && count.numel() == 1 &&
         *count.const_data_ptr<float>() >= 0;
}

// Gradients are only read, so they may share a storage with each other, as in DDP's buckets.
bool are_apart(const Adam& adam) {
  std::vector<const c10::StorageImpl*> written;
  written.reserve(4 * adam.parameters.size());
  for (const Adam::Tensors* list : {&adam.parameters, &adam.means, &adam.squares, &adam.peaks}) {
    for (const at::Tensor& tensor : *list) written.push_back(tensor.storage().unsafeGetStorageImpl());
  }
  std::ranges::sort(written);
  const auto is_written = [&](const at::Tensor& grad) {
    return std::ranges::binary_search(written, grad.storage().unsafeGetStorageImpl());
  };
  return std::ranges::adjacent_find(written) == written.end() && std::ranges::none_of(adam.grads, is_written);
}

bool can_be_one_op(const Adam& adam) {
  const auto is_beta = [](double beta) { return beta >= 0 && beta < 1; };
  if (c10::GradMode::is_enabled() || c10::impl::tls_local_dispatch_key_set().included_ != c10::default_included_set ||
      !is_beta(adam.beta1) || !is_beta(adam.beta2) || adam.parameters.empty() ||
      adam.counts.size() != adam.parameters.size() || !std::ranges::all_of(adam.counts, is_plain_count)) {
    return false;
  }
  const auto is_usual = [&](const at::Tensor& parameter) {
    return parameter.is_floating_point() && parameter.itemsize() > 1 && parameter.numel() > 0 &&
           parameter.device() == adam.parameters[0].device();
  };
  const auto matches = [&](const Adam::Tensors& list) { return std::ranges::equal(list, adam.parameters, is_plain); };
  return matches(adam.parameters) && std::ranges::all_of(adam.parameters, is_usual) && matches(adam.grads) &&
         matches(adam.means) && matches(adam.squares) && (adam.peaks.empty() || matches(adam.peaks)) && are_apart(adam);
}

}  // namespace

bool step(const Adam& adam) {
  if (!can_be_one_op(adam)) return false;
  for (const at::Tensor& count : adam.counts) ++*count.mutable_data_ptr<float>();
  c10::List<c10::Scalar> step_sizes;
  c10::List<c10::Scalar> corrections;
  for (const at::Tensor& count : adam.counts) {
    const double steps = *count.const_data_ptr<float>();
    step_sizes.push_back(-adam.rate / (1 - std::pow(adam.beta1, steps)));
    corrections.push_back(std::sqrt(1 - std::pow(adam.beta2, steps)));
  }
  const bool decays = adam.decay != 0;
  const c10::IValue shrinkage = decays && adam.is_decoupled ? c10::IValue(1 - adam.rate * adam.decay) : c10::IValue();
  const c10::IValue penalty = decays && !adam.is_decoupled ? c10::IValue(adam.decay) : c10::IValue();
  torch::jit::Stack stack{adam.parameters, adam.grads,     adam.means,   adam.squares,  adam.peaks,
                          step_sizes,      corrections,    shrinkage,    penalty,       1 - adam.beta1,
                          adam.beta2,      1 - adam.beta2, adam.epsilon, adam.maximizes};
  static const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("torchtpu::adam_", "");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.callBoxed(stack);
  for (const Adam::Tensors* list : {&adam.parameters, &adam.means, &adam.squares, &adam.peaks, &adam.counts}) {
    for (const at::Tensor& tensor : *list) tensor.unsafeGetTensorImpl()->bump_version();
  }
  return true;
}

}  // namespace torchtpu::device
