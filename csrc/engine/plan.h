// A run of calls seen as one program: what it reads, what it must give, and the key to its executable.
#pragma once

#include <span>

#include "engine/value.h"

namespace torchtpu::engine {

struct Circle;

// What programs made of the same calls can differ in.
struct Form {
  std::vector<int32_t> outputs;    // Places among the results of all the calls, in order.
  std::vector<int32_t> donations;  // For each input, the output that takes over its buffer, or -1.
};

// It points into its run, and holds only until another plan is made of the same values.
struct Plan {
  // Takes time linear in `run`. A call with a lost input is not planned: its outputs are lost too.
  explicit Plan(std::span<Call> run, bool donates = true);

  // Takes on the form of another program of the family. Gives copies of the calls for the outputs that it lacks.
  Calls adopt(const Form& other);

  // Takes on a form that has all its outputs, and donates nothing that it does not.
  void reform(Form other);

  // Has its collectives go to other ranks. Otherwise they take all ranks to hold the same data.
  void join(std::shared_ptr<const Circle> ranks);

  std::vector<const Call*> calls;  // Those that an output, a check or a collective needs.
  std::vector<Value*> inputs;
  std::vector<Value*> outputs;      // The results that something outside the run refers to,
  std::vector<const char*> makers;  // and the op that makes each.
  Form form;
  std::vector<int64_t> kept;  // Inputs that an adopted form donates, though they are still needed.
  std::vector<ir::Slot> slots;
  std::vector<uint64_t> scalars;
  std::vector<int32_t> operands;  // Of each call in turn, as a Flow numbers them.
  size_t check_count = 0;
  std::shared_ptr<const Circle> circle;
  ir::Hash family;  // Of the calls and their wiring.
  ir::Hash key;     // Of those, the form and the circle.

 private:
  void find_live_calls(std::span<Call> run);
  void wire();
  void donate();
  void make_key();
};

// Whether `calls` hold a recomputation that the compiler could merge with other work.
bool recomputes(std::span<const Call* const> calls);

// The results of `run` that something outside it refers to.
ValueList held_results(std::span<Call> run);

// Removes the calls that no outside reference or collective needs, nor, with `keep_checks`, a check.
void drop_dead_calls(Calls& run, bool keep_checks = true);

}  // namespace torchtpu::engine
