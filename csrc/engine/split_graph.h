// A traced graph that holds collectives: each of them is a call, and the work between them is merged into few.
#pragma once

#include "engine/calls/trace.h"

namespace torchtpu::engine {

// If the ranks differ, the gate must launch each collective alone, and it can split a segment only between calls. So a
// graph with collectives cannot be one Function. It is kept as pieces, each of which is recorded as one call.
//
// Scalar arguments stay data, as in eager mode. They can differ from rank to rank, and as constants they would make the
// ranks' Functions differ, which then could not share a launch.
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
    std::vector<std::optional<uint64_t>> scalars{};  // An empty one takes the next scalar of the whole call.
    bool recomputes = false;
    CollectiveFactory factory{};  // Empty unless it is a collective.
    CallSite site{};
  };

  std::vector<Piece> pieces_;
  std::vector<size_t> outputs_;
};

}  // namespace torchtpu::engine
