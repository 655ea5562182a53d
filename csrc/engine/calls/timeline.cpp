#include "engine/calls/timeline.h"

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace torchtpu::engine {
namespace {

// A plugin may tell a waiting thread that a launch is done before it tells us.
constexpr std::chrono::milliseconds kLateCallback{200};

struct Timeline {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Span> spans;
  int64_t unfinished = 0;
};

Timeline& timeline() {
  static auto& instance = *new Timeline;
  return instance;
}

void finish(Span span) {
  span.end = now_in_nanoseconds();
  const std::scoped_lock lock(timeline().mutex);
  if (span.track == Track::Launches) --timeline().unfinished;
  if (is_profiling()) timeline().spans.push_back(std::move(span));
  timeline().changed.notify_all();
}

}  // namespace

Correlation& current_correlation() {
  thread_local Correlation correlation;
  return correlation;
}

int64_t now_in_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

ScopedSpan::ScopedSpan(Track track, std::string_view name, int64_t bytes)
    : ScopedSpan(track, name, bytes, is_profiling() ? current_correlation() : Correlation()) {}

ScopedSpan::ScopedSpan(Track track, std::string_view name, int64_t bytes, Correlation correlation) {
  if (is_profiling())
    span_ = std::make_unique<Span>(track, std::string(name), now_in_nanoseconds(), 0, bytes, correlation);
}

ScopedSpan::~ScopedSpan() {
  if (span_) finish(std::move(*span_));
}

void note_launch(c10::DeviceIndex device, std::span<const Call* const> calls, const ir::Hash& name, int64_t start,
                 const Event& done) {
  const auto span = std::make_shared<Span>(Track::Launches, "program " + to_hex(name).substr(0, 8), start);
  span->bytes = resident_bytes(device);
  span->device = device;
  for (const Call* call : calls) span->calls.emplace_back(call->site, call->function);
  done.on_ready([span] { finish(std::move(*span)); });
  const std::scoped_lock lock(timeline().mutex);
  ++timeline().unfinished;
}

std::vector<Span> take_spans() {
  std::unique_lock lock(timeline().mutex);
  timeline().changed.wait_for(lock, kLateCallback, [] { return timeline().unfinished <= 0; });
  return std::exchange(timeline().spans, {});
}

}  // namespace torchtpu::engine
