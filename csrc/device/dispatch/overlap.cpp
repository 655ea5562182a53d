#include "device/dispatch/overlap.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>

namespace torchtpu::device {
namespace {

using at::Tensor;
using Merge = Overlap::Merge;

bool lists(std::string_view words, const std::string& word) {
  return (" " + std::string(words) + " ").find(" " + word + " ") != std::string::npos;
}

// The CPU makes these checks inside its kernels, where it cannot be asked without computing. Names are apart by spaces.
struct Guard {
  std::string_view ops;
  std::string_view same_or_apart;  // Arguments that may be the target, but not a part of it. "*" stands for all.
  std::string_view apart{};
};

constexpr Guard kGuards[]{
    {"addr bernoulli binary_cross_entropy binary_cross_entropy_backward cumprod cumsum glu_backward hardshrink "
     "hardsigmoid hardsigmoid_backward hardswish heaviside huber_loss huber_loss_backward log_sigmoid_backward "
     "max.dim_max median min.dim_min mish mode mse_loss mse_loss_backward nanmedian normal renorm smooth_l1_loss "
     "smooth_l1_loss_backward softshrink sort topk logcumsumexp",
     "*"},
    {"addbmm addmm addmv baddbmm", "self"},
    {"isin", "elements"},
    {"linalg_solve_triangular", "B"},
    {"masked_fill", "mask"},
    {"gather", "index", "self"},
    {"cat index index_select kthvalue linalg_cross masked_select nonzero nonzero_static take", "", "*"},
    {"index_add index_copy index_fill index_put index_reduce put scatter scatter_add scatter_reduce", "self",
     "index indices source src values"},
    {"mvlgamma threshold threshold_backward", ""},
};

// The ops that take an expanded target, by what the CPU leaves in it. It also takes one for a few others, such as
// var and triu, and leaves an accident of its loops; those are refused.
constexpr std::pair<std::string_view, Merge> kMerges[]{
    {"adaptive_max_pool3d avg_pool3d fractional_max_pool2d fractional_max_pool3d log_softmax log_softmax_backward_data "
     "max_pool3d_with_indices max_unpool2d reflection_pad3d replication_pad2d replication_pad3d softmax "
     "softmax_backward_data",
     Merge::First},
    {"bmm multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d threshold threshold_backward", Merge::Last},
    {"index_fill index_put masked_fill tril triu", Merge::Changed},
    {"nansum sum", Merge::Sum},
    {"prod", Merge::Product},
    {"amax any", Merge::Max},
    {"all amin", Merge::Min},
};

// index_put(self, indices, values, accumulate) with one mask and one value is masked_fill to the CPU.
bool fills_by_mask(std::span<const c10::IValue> given) {
  const auto is_given = [](const c10::IValue& index) { return index.isTensor() && index.toTensor().defined(); };
  const c10::ArrayRef<c10::IValue> indices = given[1].toListRef();
  if (given[3].toBool() || given[2].toTensor().numel() != 1 || std::ranges::count_if(indices, is_given) != 1)
    return false;
  const at::ScalarType dtype = std::ranges::find_if(indices, is_given)->toTensor().scalar_type();
  return dtype == at::kBool || dtype == at::kByte;
}

// An op that writes only some elements must not have them undone by the copies that it left alone.
Tensor last_changed(const Tensor& old, const Tensor& fresh, int64_t dim) {
  const Tensor has_changed = fresh.ne(old).logical_and(fresh.eq(fresh).logical_or(old.eq(old)));
  return fresh.flip(dim).gather(dim, has_changed.flip(dim).to(at::kByte).argmax(dim, /*keepdim=*/true));
}

}  // namespace

Overlap::Overlap(const std::string& name, bool is_pointwise, const c10::OperatorHandle& variant)
    : is_index_put_(name == "index_put") {
  const std::vector<c10::Argument>& arguments = variant.schema().arguments();
  // An out= variant that PyTorch generates computes apart, and then copies.
  if (!variant.schema().is_mutable() || variant.hasTag(at::Tag::generated)) return;
  const std::string overload = name + '.' + variant.schema().overload_name();
  const Guard* listed = std::ranges::find_if(
      kGuards, [&](const Guard& guard) { return lists(guard.ops, name) || lists(guard.ops, overload); });
  const Guard guard = listed != std::end(kGuards) ? *listed : Guard{name, is_pointwise ? "*" : ""};
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].alias_info()) continue;
    if (guard.apart == "*" || lists(guard.apart, arguments[i].name())) {
      guarded_.push_back({i, false});
    } else if (guard.same_or_apart == "*" || lists(guard.same_or_apart, arguments[i].name())) {
      guarded_.push_back({i, true});
    }
  }
  for (const auto& [ops, merge] : kMerges) {
    if (lists(ops, name) && (merge != Merge::Changed || !arguments.back().is_out())) merge_ = merge;
  }
}

void Overlap::check(const Tensor& target, std::span<const c10::IValue> given) const {
  if (merge_ == Merge::Refused) at::assert_no_internal_overlap(target);
  if (is_index_put_ && fills_by_mask(given)) return;
  for (const auto [argument, may_be_target] : guarded_) {
    const c10::IValue& value = given[argument];
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value)) {
      if (!item.isTensor() || !item.toTensor().defined()) continue;
      may_be_target ? at::assert_no_partial_overlap(target, item.toTensor())
                    : at::assert_no_overlap(target, item.toTensor());
    }
  }
}

Tensor Overlap::merge(const Tensor& target, Tensor result, std::span<const c10::IValue> given) const {
  const bool accumulates = is_index_put_ && given[3].toBool() && target.scalar_type() != at::kBool;
  Tensor old = target.detach();
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) != 0 || target.size(dim) == 1) continue;
    old = old.narrow(dim, 0, 1);
    switch (merge_) {
      case Merge::Last: result = result.narrow(dim, -1, 1); break;
      case Merge::Changed:
        result = accumulates ? old.add(result.sub(old).sum(dim, /*keepdim=*/true)) : last_changed(old, result, dim);
        break;
      case Merge::Sum: result = result.sum(dim, /*keepdim=*/true); break;
      case Merge::Product: result = result.prod(dim, /*keepdim=*/true); break;
      case Merge::Max: result = result.amax(dim, /*keepdim=*/true); break;
      case Merge::Min: result = result.amin(dim, /*keepdim=*/true); break;
      default: result = result.narrow(dim, 0, 1);
    }
  }
  return result;
}

}  // namespace torchtpu::device
