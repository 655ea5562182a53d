// Finds the loop in a list of calls, for the segmenter.
#pragma once

#include <optional>
#include <span>

#include "engine/calls/call.h"

namespace torchtpu::engine {

// `iterations` repetitions of `period` calls, from call number `start` on.
struct Loop {
  size_t start, period, iterations;
  bool sizes_vary;  // As when a text grows by a token in each iteration.
};

// The loop that makes up most of `calls`, if there is one. A stack of like layers is none: each has its own weights.
std::optional<Loop> find_loop(std::span<const Call> calls);

// There must be at least one word.
size_t shortest_period(std::span<const uint64_t> words);

}  // namespace torchtpu::engine
