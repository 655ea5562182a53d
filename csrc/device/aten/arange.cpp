// torch.arange. Its length depends on its numbers, so the length is found here and the numbers can stay data.
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "ir/type.h"

namespace torchtpu::device {
namespace {

at::Tensor& arange(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step, at::Tensor& out) {
  TORCH_CHECK_NOT_IMPLEMENTED(ir::is_float(out.scalar_type()) || ir::is_integer(out.scalar_type()),
                              "arange(): expected a dtype of real numbers, got ", out.scalar_type());
  const int64_t length = out.scalar_type() == at::kLong ? at::native::compute_arange_size<int64_t>(start, end, step)
                                                        : at::native::compute_arange_size<double>(start, end, step);
  if (out.numel() != length) at::native::resize_output(out, {length});
  static const auto progression = c10::Dispatcher::singleton()
                                      .findSchemaOrThrow("torchtpu::progression_", "")
                                      .typed<at::Tensor&(at::Tensor&, const at::Scalar&, const at::Scalar&)>();
  return progression.redispatch(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), out, start, step);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("arange.start_out", TORCH_FN(arange)); }

}  // namespace
}  // namespace torchtpu::device
