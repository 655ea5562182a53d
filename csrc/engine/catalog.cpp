#include "engine/catalog.h"

#include <algorithm>

#include "engine/link.h"
#include "engine/runtime.h"
#include "ir/printer.h"

namespace torchtpu::engine {
namespace {

// Each executable of the CPU plugin takes several memory mappings, and Linux allows a process 65,530.
constexpr size_t kCachedPrograms = 2048;
// A program counts once more for each so many primitives, which bounds the bytes that the cache holds.
constexpr size_t kNodesInAUnit = 512;

constexpr size_t kFormsRemembered = 4;
constexpr int64_t kLaunchesBeforeLending = 2;
// A borrowed program does a little more work than is needed. After this many steps a compile pays.
constexpr int64_t kMostLoans = 1000;

// An offset stays a constant for as long as its program has only seen it with one value.
bool stays_baked(const Program& program, const Plan& plan, size_t slot) {
  return program.baked[slot] && program.scalars[slot] == plan.scalars[slot];
}

bool suits(const Program& program, const Plan& plan) {
  for (size_t slot = 0; slot < plan.slots.size(); ++slot) {
    if (program.baked[slot] != stays_baked(program, plan, slot)) return false;
  }
  return true;
}

}  // namespace

Catalog& Catalog::live() {
  static auto& instance = *new Catalog(
      [](Program& program, const ir::Function& function) {
        program.compilation = compile(ir::print(function, program.form.donations), function.nodes().size());
      },
      kCachedPrograms);
  return instance;
}

ProgramPtr Catalog::program_for(const Plan& plan) {
  ProgramPtr known = programs_.find(plan.key);
  if (known && suits(*known, plan)) {
    if (this == &live()) ++counters.cache_hits;
    return known;
  }

  // An offset that has moved in one form of a program will move in the others.
  std::vector<ir::Hash> forms;
  if (const auto family = families_.find(plan.family)) forms = *family;
  if (!known && !forms.empty()) known = programs_.find(forms.back());
  const auto program = std::make_shared<Program>();
  program->form = plan.form;
  program->scalars = plan.scalars;
  for (size_t slot = 0; slot < plan.slots.size(); ++slot) {
    program->baked.push_back(known ? stays_baked(*known, plan, slot) : plan.slots[slot].is_offset);
  }
  program->takes_scalars = std::ranges::count(program->baked, false) > 0;
  const ir::FunctionPtr function = link(plan, program->baked);
  build_(*program, *function);

  std::erase(forms, plan.key);
  if (forms.size() == kFormsRemembered) forms.erase(forms.begin());
  forms.push_back(plan.key);
  families_.put(plan.family, std::make_shared<const std::vector<ir::Hash>>(std::move(forms)));
  return programs_.put(plan.key, program, 1 + function->nodes().size() / kNodesInAUnit);
}

ProgramPtr Catalog::lender_for(const Plan& plan, const std::function<bool(const Value&)>& may_lack) {
  const auto family = programs_.find(plan.key) ? nullptr : families_.find(plan.family);
  if (!family) return nullptr;
  ProgramPtr best;
  for (const ir::Hash& key : *family) {
    ProgramPtr program = programs_.find(key);
    if (!program || program->launches < kLaunchesBeforeLending || program->loans >= kMostLoans) continue;
    if (!suits(*program, plan)) continue;
    if (std::ranges::includes(program->form.outputs, plan.form.outputs)) return program;
    bool serves = true;
    for (size_t i = 0; serves && i < plan.outputs.size(); ++i) {
      serves = std::ranges::binary_search(program->form.outputs, plan.form.outputs[i]) || may_lack(*plan.outputs[i]);
    }
    if (serves) best = std::move(program);
  }
  return best;
}

}  // namespace torchtpu::engine
