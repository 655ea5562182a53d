// The programs that are in memory, by the keys of their plans. All modes and devices share them.
#pragma once

#include "engine/buckets.h"
#include "engine/compiler.h"
#include "engine/lru.h"
#include "engine/plan.h"

namespace torchtpu::engine {

struct Program {
  Form form;
  std::vector<bool> baked;        // Which slots were compiled in as constants,
  std::vector<uint64_t> scalars;  // and with which values.
  bool takes_scalars = false;
  ir::Dims devices;                // Those that run it together, if they are wired to each other.
  std::optional<Padding> padding;  // Set if it shares its executable with other sizes,
  ir::Hash shared_as{};            // under this key.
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
  Catalog(Build build, size_t capacity)
      : build_(std::move(build)),
        programs_(capacity),
        families_(capacity),
        padded_(capacity),
        drafts_(capacity),
        streaks_(capacity) {}

  // The catalog whose programs run.
  static Catalog& live();

  // The slots that a program for `plan` would have as constants.
  std::vector<bool> baking_for(const Plan& plan);

  ProgramPtr program_for(const Plan& plan);

  // A linked Function, padded if its sizes vary, and not yet compiled.
  struct Draft {
    ir::FunctionPtr function{};
    ir::Hash structure{};  // Of the exact Function,
    int64_t floor = 0;     // and its least bound at the time.
    std::optional<Padding> padding{};
    std::vector<int32_t> donations{};  // These two are set with `padding`.
    ir::Hash key{};                    // Equal keys mean equal executables.
  };

  // For a plan with other ranks: what this rank would launch, and the program for what they have agreed on.
  std::shared_ptr<const Draft> draft_for(const Plan& plan, const std::vector<bool>& baked);
  ProgramPtr program_for(const Plan& plan, std::vector<bool> baked, const Draft* padded);

  // For a plan that has no program yet, a well-used one of its family that gives all its outputs, or else one that
  // gives all but some that `may_lack` accepts. So whether a step's gradients are still held does not cost a compile.
  ProgramPtr lender_for(const Plan& plan, const std::function<bool(const Value&)>& may_lack);

  Buckets& buckets() { return buckets_; }
  void forget(const Plan& plan);
  void clear();

 private:
  Draft draft(const Plan& plan, const ir::FunctionPtr& exact);
  ProgramPtr make(const Plan& plan, std::vector<bool> baked, const Draft& draft);
  bool has_settled(const ir::Hash& structure, const ir::Hash& key);

  Build build_;
  Lru<Program> programs_;
  Lru<std::vector<ir::Hash>> families_;  // The latest keys of each.
  Buckets buckets_;
  Lru<Program> padded_;  // By their drafts' keys. Each holds the executable for many of `programs_`.
  Lru<Draft> drafts_;
  Lru<std::pair<ir::Hash, int64_t>> streaks_;  // By structure: the latest plan's key, and how often it has recurred.
};

}  // namespace torchtpu::engine
