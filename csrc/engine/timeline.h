// What the engine did and when, while a profiler runs.
#pragma once

#include <atomic>

#include "engine/plan.h"

namespace torchtpu::engine {

inline std::atomic<bool> profiling{false};
inline bool is_profiling() { return profiling.load(std::memory_order_relaxed); }

Cause& current_cause();  // This thread's.

enum class Track : uint8_t { Recording, Compiles, Launches, Ranges, Ops, Transfers, Collectives };

struct Span {
  Track track;
  std::string name;
  int64_t start;  // In nanoseconds since the epoch. A launch may then still wait for earlier ones.
  int64_t end = 0;
  int64_t bytes = 0;  // That it moves, or that are on the device after a launch.
  Cause cause{};
  c10::DeviceIndex device = 0;
  std::vector<std::pair<Site, ir::FunctionPtr>> calls{};  // Of a launch.
};

int64_t now_in_nanoseconds();

// Notes a span for as long as it lives, if a profiler runs.
class Stopwatch {
 public:
  Stopwatch(Track track, std::string_view name, int64_t bytes = 0);
  Stopwatch(Track track, std::string_view name, int64_t bytes, Cause cause);
  ~Stopwatch();
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  std::unique_ptr<Span> span_;
};

// Notes a launch that began at `start`, and ends with `done`.
void note_launch(c10::DeviceIndex device, const Plan& plan, const ir::Hash& name, int64_t start,
                 const pjrt::Event& done);

// The spans that have ended since the last call.
std::vector<Span> take_spans();

}  // namespace torchtpu::engine
