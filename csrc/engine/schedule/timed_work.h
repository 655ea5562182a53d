// Finds the work that a clock would miss, for the segmenter. A program leaves out the calls whose results nothing
// holds, and XLA computes equal calls once. That suits a step, but a benchmark is made of just such calls.
//
// All of this only guides cuts and adds outputs, so a wrong guess costs time and never a value.
#pragma once

#include <span>

#include "engine/calls/call.h"

namespace torchtpu::engine {

// What some calls would cost as one program. The unit is an arithmetic operation, or an element read or written.
struct Work {
  double computed = 0;
  double dropped = 0;
  double dropped_fills = 0;  // Apart from `dropped`: what is made from nothing, such as weights that are overwritten.
  const char* dropped_at = nullptr;  // The line of the costliest call among `dropped`.
  bool drops_backward = false;       // There is a backward pass, and nothing needs any of it.
};

Work work_of(std::span<const Call> calls);

// The bounds of the turns of a loop that would time as a fraction of itself, or nothing. Unless the calls are
// `complete`, the last turn may still grow and is left out. A loop that only fills tensors counts `with_fills`.
std::vector<size_t> find_turns(std::span<const Call> calls, bool complete, bool with_fills);

// The results that must be held for all of `calls` to be computed.
ArrayList loose_ends(std::span<const Call> calls);

// Whether those are mostly of one turn. To hold those of many turns in one program could fill the device.
bool ends_once(std::span<const Call> calls);

}  // namespace torchtpu::engine
