#include "device/dispatch/tracing.h"

#include <algorithm>

#include "device/runtime/scope.h"
#include "device/storage/access.h"

namespace torchtpu::device {

bool Tracing::run(engine::Trace::Kind kind, c10::DeviceIndex device, c10::function_ref<void(Tracing&)> body) {
  Tracing tracing(kind, device);
  try {
    run_with_plain_dispatch([&] { body(tracing); });
  } catch (const std::exception&) {
    if (!tracing.trace_.is_untraceable()) throw;
  }
  return !tracing.trace_.is_untraceable();
}

at::Tensor Tracing::tracer_for(size_t operand, const lower::TensorMeta& meta) {
  if (meta.numel() == 0) return new_tensor(device_, meta);
  const engine::ArrayPtr array = trace_.tracer(meta.type(), device_);
  return tracers_.emplace_back(operand, new_tensor(device_, meta, array), array).tensor;
}

bool Tracing::is_used(const Tracer& tracer, const engine::ArrayList& results) const {
  return trace_.reads(*tracer.array) || std::ranges::find(results, tracer.array) != results.end();
}

}  // namespace torchtpu::device
