// Says what a tensor's validity rests on, where the arithmetic does not show that. No program changes by it.
#pragma once

#include <ATen/core/Tensor.h>

#include "engine/calls/trace.h"

namespace torchtpu::device {

// Makes `tensor` invalid if `source` is.
void make_depend(const at::Tensor& tensor, const at::Tensor& source);

// The same elements, which count as valid unless they are `used`. Ranks that differ in `used` still share a program.
at::Tensor valid_unless(bool used, const at::Tensor& tensor);

// Raises what reading `tensor` would, and copies nothing.
void expect_valid(const at::Tensor& tensor);

// While it lives, this thread runs one op as many calls, as a decomposition that cannot be traced does. An assertion
// among them has no result that its failure could invalidate, so this collects them, and `guard` makes the op's results
// depend on them.
class Assertions {
 public:
  explicit Assertions(const char* op);
  ~Assertions();
  Assertions(const Assertions&) = delete;
  Assertions& operator=(const Assertions&) = delete;

  // Null unless this thread's calls are parts of such an op.
  static Assertions* current();

  // Records a call that has checks and no results.
  void record(c10::DeviceIndex device, engine::Call&& call);

  // Raises if one has failed, so that the op does not go on with what it reads.
  void expect_held() const;

  // `result`, but invalid if any of the assertions has failed.
  engine::ArrayPtr guard(engine::ArrayPtr result) const;

 private:
  Assertions* outer_;
  const char* op_;
  const engine::Trace* trace_ = engine::Trace::current();
  engine::ArrayList flags_;  // One dummy result for each assertion, which is invalid if that has failed.
};

}  // namespace torchtpu::device
