// Finds what repeats in a run of calls, so that it is cut at the same point of each turn.
#pragma once

#include <optional>
#include <span>

#include "engine/value.h"

namespace torchtpu::engine {

// `turns` repetitions of `period` calls, from call number `start` on.
struct Loop {
  size_t start, period, turns;
};

// The loop that makes up most of `run`, if there is one. A stack of like layers is none: each has its own weights.
std::optional<Loop> find_loop(std::span<const Call> run);

// The places of the random draws that initialise a large model at the start of `run`, if they do.
std::vector<size_t> find_initializers(std::span<const Call> run);

}  // namespace torchtpu::engine
