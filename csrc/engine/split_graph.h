// A traced graph that holds collectives: each of them is a call, and the work between them is merged into few.
#pragma once

#include "engine/calls/trace.h"

namespace torchtpu::engine {

// The gate can take a segment apart only between calls, so a collective never shares a Function with other work.
// Scalars stay data, as in eager mode: they can be a rank's own numbers, and ranks share a launch only if their calls
// are equal.
class SplitGraph {
 public:
  // The other arguments are those of `Trace::finish`.
  SplitGraph(const Trace& trace, const ArrayList& inputs, const ArrayList& outputs, const ArrayList& scalars);

  // Whether one of its process groups has been destroyed. Another may have its name by now.
  bool is_stale() const;

  // Does what `engine::record` would do with `whole`, a call of the Function that the same trace gave.
  ArrayList record(c10::DeviceIndex device, const Call& whole) const;

 private:
  // Arrays are numbered: the inputs, and then the results of each piece in turn.
  struct Piece {
    ir::FunctionPtr function;
    std::vector<size_t> inputs{};
    std::vector<std::optional<uint64_t>> scalars{};  // An empty one is the next of the caller's.
    bool recomputes = false;
    CollectiveFactory factory{};  // Empty unless it is a collective.
    CallSite site{};
  };

  std::vector<Piece> pieces_;
  std::vector<size_t> outputs_;
};

}  // namespace torchtpu::engine
