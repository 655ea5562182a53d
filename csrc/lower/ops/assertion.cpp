// Conditions that are tested on the device, and raised late.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

void assert_true(Tensor condition, const std::string& message) {
  TORCH_CHECK(condition.numel() == 1, "expected a condition with one element, got shape ", condition.shape());
  check_all(condition.as(DType::Bool), message);
}

const Family kFamily{[] {
  op("_assert_async.msg", assert_true);
  op("_assert_async.default",
     [](Tensor x) { assert_true(x, "Expected Tensor with single nonzero value, but got zero"); });
}};

}  // namespace
}  // namespace torchtpu::lower
