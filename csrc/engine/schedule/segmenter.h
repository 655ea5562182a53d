// Decides where a device's pending calls are cut into segments, each of which becomes one program. It looks only at
// the calls and the hints that it is given: not at a clock, a cache or a device. So all runs and ranks cut alike.
//
// Besides cutting on demand, it has four rules:
// - Step: a step is one program. It ends where a hint says, or where a forward pass follows a backward pass.
// - State: new weights and optimizer state get programs of their own, so that the first step is like the later ones.
// - Loop: a loop is cut at the same point of each iteration, so that its segments share a program.
// - Cap: only so many calls, and so many uploaded bytes, are pending.
#pragma once

#include "engine/calls/call.h"

namespace torchtpu::engine {

struct Reason {
  const char* text = nullptr;  // It completes "a cut for". Null stands for no cut.
  const char* line = nullptr;  // Unless that is the line of the op at hand.
};

// What the calls do not tell.
struct Hints {
  Reason step_end{};           // The cut waits for the next op. By then the step's gradients have been dropped.
  bool has_backward = false;   // Whether a backward pass has begun since the last cut.
  int64_t uploaded_bytes = 0;  // Since the first pending call.
  size_t searched = 0;         // How many calls the last search for a loop has left pending.
};

struct Segment {
  Calls calls;
  Reason reason;
  bool is_training_step = false;
  ArrayList losses{};  // To be held while it is planned, so that a step gives them whether or not the script looks.
};

// Takes the segments that are due out of `pending`, before an op of phase `next`, and updates the hints.
std::vector<Segment> cut_before_op(Calls& pending, Hints& hints, Phase next);

// Takes all that is pending.
std::vector<Segment> cut_all(Calls& pending, Hints& hints, Reason reason);

// Takes the calls up to the last collective.
Segment cut_after_collectives(Calls& pending);

}  // namespace torchtpu::engine
