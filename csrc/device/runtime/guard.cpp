#include "device/runtime/guard.h"

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>

#include "device/runtime/scope.h"
#include "device/runtime/torch_features.h"
#include "engine/backends/platform.h"
#include "engine/base/event.h"
#include "engine/base/settings.h"
#include "engine/base/sync_debug.h"
#include "engine/calls/trace.h"
#include "engine/engine.h"

namespace torchtpu::device {
namespace {

using Clock = std::chrono::steady_clock;

thread_local c10::DeviceIndex device_of_thread = 0;
thread_local std::array<c10::StreamId, kMostDevices> streams_of_thread{};

c10::Device tpu(c10::DeviceIndex index) { return {c10::kPrivateUse1, index}; }

c10::Stream current_stream(c10::DeviceIndex index) {
  return c10::Stream(c10::Stream::UNSAFE, tpu(index), streams_of_thread[index]);
}

struct CapturingStreams {
  std::mutex mutex;
  std::vector<c10::Stream> all;
  bool overrode_stale_streams = false;  // Before the first of them.
};

CapturingStreams& capturing_streams() {
  static auto& instance = *new CapturingStreams;
  return instance;
}

// Gives the setting as it was.
bool override_stale_streams(bool overrides) {
#if TORCHTPU_HAS_STALE_STREAM_CHECK
  const bool before = at::globalContext().overrideStaleCaptureStream();
  at::globalContext().setOverrideStaleCaptureStream(overrides);
#else  // A stale stream is only warned of, and harms no capture of ours.
  const bool before = !at::globalContext().warnOnAccumulateGradStreamMismatch();
  at::globalContext().setWarnOnAccumulateGradStreamMismatch(!overrides);
#endif
  return before;
}

// All threads start on the default stream, so a capture on that is its own thread's alone.
bool is_capturing_side_stream(const c10::Stream& stream) {
  if (!CapturingStream::exists() || stream.id() == 0) return false;
  const std::scoped_lock lock(capturing_streams().mutex);
  return std::ranges::count(capturing_streams().all, stream) > 0;
}

// Recording an event must not cut a fused program, so only one that is timed is tied to a launch at once. Any other
// is tied when first asked about, to all the work before that moment, which covers the work before its recording.
class Event {
 public:
  Event(c10::DeviceIndex device, bool timed) : device_(device) {
    if (!timed) return;
    engine::Trace::forbid("a timed event");
    reached();
  }

  const std::shared_future<Clock::time_point>& reached() {
    std::call_once(tied_, [&] {
      const auto promise = std::make_shared<std::promise<Clock::time_point>>();
      reached_ = promise->get_future();
      engine::queue_of(device_).when_done([promise] { promise->set_value(Clock::now()); });
    });
    return reached_;
  }

  bool is_reached() {
    engine::Trace::forbid("a query of an event, or a wait for one");
    if (reached().wait_for(Clock::duration()) == std::future_status::ready) return true;
    engine::queue_of(device_).note_poll();
    return false;
  }

  void wait() {
    engine::wait_interruptibly(
        [&](auto time) { return is_reached() || reached_.wait_for(time) == std::future_status::ready; });
  }

 private:
  c10::DeviceIndex device_;
  std::once_flag tied_;
  std::shared_future<Clock::time_point> reached_;
};

// Each call sees the writes that were issued before it, which satisfies any order that streams can ask for.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return engine::device_count(); }
  c10::Device getDevice() const override { return tpu(device_of_thread); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { device_of_thread = index_of(device); }

  void setDevice(c10::Device device) const override {
    if (index_of(device) != device_of_thread) engine::check_device(device.index());
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (size_t dtype = 0; dtype < static_cast<size_t>(ir::DType::Undefined); ++dtype) {
      const bool is_lacking = static_cast<ir::DType>(dtype) == ir::DType::ComplexDouble && engine::targets_tpu;
      if (!ir::element_name(static_cast<ir::DType>(dtype)).empty() && !is_lacking)
        capability.capability_data.capability_bits |= 1ULL << dtype;
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(index_of(device)); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> next{1};
    return stream(device, next++);
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(streams_of_thread[index_of(next.device())], next.id()));
  }

  bool queryStream(const c10::Stream& stream) const override {
    return engine::queue_of(stream.device_index()).is_done();
  }

#if TORCHTPU_HAS_GRAPHS
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return is_capturing_side_stream(stream) ||
           (engine::Trace::is_capturing() && stream == current_stream(stream.device_index()));
  }
#endif

  // As on CUDA, a wait for the whole device or for an event is not announced.
  void synchronizeStream(const c10::Stream& stream) const override {
    engine::announce_wait("a stream's synchronize()");
    synchronizeDevice(stream.device_index());
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    run_as_wait([&] { engine::queue_of(index_of(tpu(index))).synchronize(); });
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index, c10::EventFlag flag) const override {
    auto* fresh = new Event(stream.device_index(), flag == c10::EventFlag::BACKEND_DEFAULT);
    destroyEvent(std::exchange(*event, fresh), index);
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

  bool queryEvent(void* event) const override { return !event || static_cast<Event*>(event)->is_reached(); }

  void synchronizeEvent(void* event) const override {
    if (event) static_cast<Event*>(event)->wait();
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    report_notices(/*with_failures=*/false);
    const auto time = [](void* event) { return static_cast<Event*>(event)->reached().get(); };
    return std::chrono::duration<double, std::milli>(time(end) - time(start)).count();
  }

 private:
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, tpu(index_of(device)), id);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

c10::DeviceIndex current_device() { return device_of_thread; }

bool is_on_side_stream(c10::DeviceIndex device) { return streams_of_thread[device] != 0; }

// Autograd would refuse a weight whose node remembers the default stream from an earlier step, as under DDP. Here that
// does no harm, since a capture takes its thread's ops on every stream.
CapturingStream::CapturingStream(c10::DeviceIndex device) : stream_(current_stream(device)) {
  expect_none(device);
  const std::scoped_lock lock(capturing_streams().mutex);
  capturing_streams().all.push_back(stream_);
  if (count_++ == 0) capturing_streams().overrode_stale_streams = override_stale_streams(true);
}

CapturingStream::~CapturingStream() {
  const std::scoped_lock lock(capturing_streams().mutex);
  capturing_streams().all.erase(std::ranges::find(capturing_streams().all, stream_));
  if (--count_ == 0) override_stale_streams(capturing_streams().overrode_stale_streams);
}

void CapturingStream::expect_none(c10::DeviceIndex device) {
  TORCH_CHECK(!exists() || !is_capturing_side_stream(current_stream(device)),
              "another thread is capturing a graph on this stream, and a graph takes the ops of that thread alone");
}

}  // namespace torchtpu::device
