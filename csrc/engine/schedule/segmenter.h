// Decides where a device's pending calls are cut into segments, each of which becomes one program. It looks only at
// the calls and the hints that it is given: not at a clock, a cache or a device. So all runs and ranks cut alike.
//
// Besides cutting on demand, it has five rules:
// - Step: a step is one program. It ends where a hint says, or where a forward pass follows a backward pass.
// - State: new weights and optimizer state get programs of their own, so that the first step is like the later ones.
// - Loop: a loop is cut at the same point of each iteration, so that its segments share a program.
// - Timing: what a benchmark repeats or drops is computed all the same, each turn of its loop as one launch.
// - Cap: only so many calls, and so many uploaded bytes, are pending.
#pragma once

#include "engine/calls/call.h"

namespace torchtpu::engine {

struct Reason {
  const char* text = nullptr;  // It completes "a cut for". Null stands for no cut.
  const char* line = nullptr;  // Unless that is the line of the op at hand.
};

// What has happened since the last mark: a synchronization or an event, at which a script may have read its clock.
struct Lap {
  enum class Stage : uint8_t {
    Open,    // Work that ends at a mark may be a benchmark's warm-up.
    Marked,  // A mark came last, so such work is timed.
    Busy,    // A step or a read has been cut, and dead calls after it are its leftovers.
  } stage = Stage::Open;
  bool is_tallied = false;  // It began at a mark and has had no step.
  double computed = 0;
  double dropped = 0;
  const char* dropped_at = nullptr;

  // Whether a clock around it has missed most of its work, and enough to show.
  bool has_misled() const;
};

// What the calls do not tell.
struct Hints {
  Reason step_end{};           // The cut waits for the next op. By then the step's gradients have been dropped.
  bool has_backward = false;   // Whether a backward pass has begun since the last cut.
  int64_t uploaded_bytes = 0;  // Since the first pending call.
  bool is_at_mark = false;     // Whether the cut at hand is for a mark.
  size_t searched = 0;         // How many calls the last search for a loop has left pending.
  Lap lap{};                   // It outlasts cuts.
};

struct Segment {
  Calls calls;
  Reason reason;
  bool is_training_step = false;
  ArrayList pins{};  // To be held while it is planned, so that it gives them whether or not the script looks.
};

// Takes the segments that are due out of `pending`, before an op of phase `next`, and updates the hints.
std::vector<Segment> cut_before_op(Calls& pending, Hints& hints, Phase next);

// Takes all that is pending.
std::vector<Segment> cut_all(Calls& pending, Hints& hints, Reason reason);

// Takes the calls up to the last collective.
Segment cut_after_collectives(Calls& pending);

}  // namespace torchtpu::engine
