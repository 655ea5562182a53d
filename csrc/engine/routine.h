// A traced graph that holds collectives: each of them is a call, and the work between them is merged into few.
#pragma once

#include <map>

#include "engine/collective.h"

namespace torchtpu::engine {

// The gate can take a run apart only between calls, so a collective never shares a Function with other work. Scalars
// stay data, as in eager mode: they can be a rank's own numbers, and ranks share a launch only if their calls are
// equal.
class Routine {
 public:
  // `issuers` has the place in `calls` of each collective. The other arguments are those of `Trace::finish`.
  Routine(const Calls& calls, const std::map<size_t, Issuer>& issuers, const ValueList& inputs,
          const ValueList& outputs, const ValueList& scalars);

  // Whether one of its process groups has been destroyed. Another may have its name by now.
  bool is_stale() const;

  // Does what `engine::record` would do with `whole`, a call of the Function that the same trace gave.
  ValueList record(c10::DeviceIndex device, const Call& whole) const;

 private:
  // Values are numbered: the inputs, and then the results of each step in turn.
  struct Step {
    ir::FunctionPtr function;
    std::vector<size_t> inputs{};
    std::vector<std::optional<uint64_t>> scalars{};  // An empty one is the next of the caller's.
    bool recomputes = false;
    Issuer issuer{};  // Empty unless it is a collective.
    Site site{};
  };

  std::vector<Step> steps_;
  std::vector<size_t> outputs_;
};

}  // namespace torchtpu::engine
