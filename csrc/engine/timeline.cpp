#include "engine/timeline.h"

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "engine/store.h"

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

Cause& current_cause() {
  thread_local Cause cause;
  return cause;
}

int64_t now_in_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

Stopwatch::Stopwatch(Track track, std::string_view name, int64_t bytes)
    : Stopwatch(track, name, bytes, is_profiling() ? current_cause() : Cause()) {}

Stopwatch::Stopwatch(Track track, std::string_view name, int64_t bytes, Cause cause) {
  if (is_profiling()) span_ = std::make_unique<Span>(track, std::string(name), now_in_nanoseconds(), 0, bytes, cause);
}

Stopwatch::~Stopwatch() {
  if (span_) finish(std::move(*span_));
}

void note_launch(c10::DeviceIndex device, const Plan& plan, const ir::Hash& name, int64_t start,
                 const pjrt::Event& done) {
  const auto span = std::make_shared<Span>(Track::Launches, "program " + spell(name).substr(0, 8), start);
  span->bytes = resident_bytes(device);
  span->device = device;
  for (const Call* call : plan.calls) span->calls.emplace_back(call->site, call->function);
  try {
    done.on_ready([span] { finish(std::move(*span)); });
  } catch (const pjrt::Error&) {
    return;  // The launch goes on, unseen.
  }
  const std::scoped_lock lock(timeline().mutex);
  ++timeline().unfinished;
}

std::vector<Span> take_spans() {
  std::unique_lock lock(timeline().mutex);
  timeline().changed.wait_for(lock, kLateCallback, [] { return timeline().unfinished <= 0; });
  return std::exchange(timeline().spans, {});
}

}  // namespace torchtpu::engine
