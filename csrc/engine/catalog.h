// The programs that are in memory, by the keys of their plans. All modes and devices share them.
#pragma once

#include "engine/compiler.h"
#include "engine/lru.h"
#include "engine/plan.h"

namespace torchtpu::engine {

struct Program {
  Form form;
  std::vector<bool> baked;        // Which slots were compiled in as constants,
  std::vector<uint64_t> scalars;  // and with which values.
  bool takes_scalars = false;
  Compilation compilation;
  size_t number = 0;  // In a rehearsal's list.
  mutable std::atomic<int64_t> launches{0};
  mutable std::atomic<int64_t> loans{0};
};

using ProgramPtr = std::shared_ptr<const Program>;

class Catalog {
 public:
  // Finishes a new program, given its linked Function.
  using Build = std::function<void(Program&, const ir::Function&)>;
  Catalog(Build build, size_t capacity) : build_(std::move(build)), programs_(capacity), families_(capacity) {}

  // The catalog whose programs run.
  static Catalog& live();

  ProgramPtr program_for(const Plan& plan);

  // For a plan that has no program yet, a well-used one of its family that gives all its outputs, or else one that
  // gives all but some that `may_lack` accepts. So whether a step's gradients are still held does not cost a compile.
  ProgramPtr lender_for(const Plan& plan, const std::function<bool(const Value&)>& may_lack);

  void forget(const Plan& plan) { programs_.erase(plan.key); }
  void clear() { programs_.clear(); }

 private:
  Build build_;
  Lru<Program> programs_;
  Lru<std::vector<ir::Hash>> families_;  // The latest keys of each.
};

}  // namespace torchtpu::engine
