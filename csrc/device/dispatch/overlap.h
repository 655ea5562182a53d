// What the CPU does when an op's target shares memory with itself or with an argument.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace torchtpu::device {

// Arrays are immutable here, so any overlap could be allowed. It is refused where the CPU refuses it, so that a script
// that runs here runs there too.
class Overlap {
 public:
  // `variant` writes to some of its arguments, and `name` is that of its op, as users know it.
  Overlap(const std::string& name, bool is_pointwise, const c10::OperatorHandle& variant);

  void check(const at::Tensor& target, std::span<const c10::IValue> given) const;

  // Whether an expanded target needs `merge`. Without it, a write keeps the first element.
  bool merges() const { return merge_ > Merge::First; }

  // What an expanded `target` keeps of `result`: one element along each expanded dimension.
  at::Tensor merge(const at::Tensor& target, at::Tensor result, std::span<const c10::IValue> given) const;

  enum class Merge : uint8_t { Refused, First, Last, Changed, Sum, Product, Max, Min };

 private:
  struct Guarded {
    size_t argument;
    bool may_be_target;  // Whether it may be exactly the target's elements.
  };
  c10::SmallVector<Guarded, 3> guarded_;
  Merge merge_ = Merge::Refused;
  bool is_index_put_;
};

}  // namespace torchtpu::device
