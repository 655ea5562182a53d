// A run of calls seen as one program: what it reads, what it must give, and the key to its executable.
#pragma once

#include <span>

#include "engine/value.h"

namespace torchtpu::engine {

struct Plan {
  // Takes time linear in `run`. A call with a failed input is not planned: its outputs fail too.
  explicit Plan(std::span<Call> run);

  std::vector<const Call*> calls;  // Those that an output or a check needs.
  std::vector<Value*> inputs;
  std::vector<Value*> outputs;     // The results that something outside the run refers to.
  std::vector<int32_t> donations;  // For each input, the output that takes over its buffer, or -1.
  std::vector<ir::Slot> slots;
  std::vector<uint64_t> scalars;
  bool has_checks = false;
  ir::Hash key;

 private:
  void find_live_calls(std::span<Call> run);
  void wire();
  void donate();
};

}  // namespace torchtpu::engine
