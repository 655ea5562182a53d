// What the engine did and when, while a profiler runs.
#pragma once

#include <atomic>

#include "engine/calls/call.h"

namespace torchtpu::engine {

inline std::atomic<bool> profiling{false};
inline bool is_profiling() { return profiling.load(std::memory_order_relaxed); }

Correlation& current_correlation();  // This thread's.

enum class Track : uint8_t { Recording, Compiles, Launches, Ranges, Ops, Transfers, Collectives };

struct Span {
  Track track;
  std::string name;
  int64_t start;  // In nanoseconds since the epoch. A launch may then still wait for earlier ones.
  int64_t end = 0;
  int64_t bytes = 0;  // That it moves, or that are on the device after a launch.
  Correlation correlation{};
  c10::DeviceIndex device = 0;
  std::vector<std::pair<CallSite, ir::FunctionPtr>> calls{};  // Of a launch.
};

int64_t now_in_nanoseconds();

// Notes a span for as long as it lives, if a profiler runs.
class ScopedSpan {
 public:
  ScopedSpan(Track track, std::string_view name, int64_t bytes = 0);
  ScopedSpan(Track track, std::string_view name, int64_t bytes, Correlation correlation);
  ~ScopedSpan();
  ScopedSpan(const ScopedSpan&) = delete;
  ScopedSpan& operator=(const ScopedSpan&) = delete;

 private:
  std::unique_ptr<Span> span_;
};

// Notes a launch that began at `start`, and ends with `done`.
void note_launch(c10::DeviceIndex device, std::span<const Call* const> calls, const ir::Hash& name, int64_t start,
                 const Event& done);

// The spans that have ended since the last call.
std::vector<Span> take_spans();

}  // namespace torchtpu::engine
