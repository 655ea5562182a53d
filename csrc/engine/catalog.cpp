#include "engine/catalog.h"

#include <algorithm>

#include "engine/collective.h"
#include "engine/diagnosis.h"
#include "engine/link.h"
#include "engine/runtime.h"
#include "ir/printer.h"

namespace torchtpu::engine {
namespace {

constexpr size_t kCachedPrograms = 2048;
// A program counts once more for each so many primitives, which bounds the bytes that the cache holds.
constexpr size_t kNodesInAUnit = 512;

// The CPU plugin crashes when the process has used the 65,530 memory mappings that Linux allows. An executable takes a
// few for each of its modules, of which it has up to 32.
size_t units_of_mappings(size_t nodes) { return runs_on_tpu() ? 0 : std::min<size_t>(nodes / 16, 6); }

constexpr size_t kFormsRemembered = 4;
constexpr int64_t kLaunchesBeforeLending = 2;
// A borrowed program does a little more work than is needed. After this many steps a compile pays.
constexpr int64_t kMostLoans = 1000;

// Sizes that have not changed for this many launches get an exact program.
constexpr int64_t kLaunchesToSettle = 100;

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
        const ir::Module module(function, {program.form.donations, program.devices, runs_on_tpu()});
        program.compilation =
            compile(module.text(), runs_on_tpu() ? module.located_text() : "", function.nodes().size());
      },
      kCachedPrograms);
  return instance;
}

std::vector<bool> Catalog::baking_for(const Plan& plan) {
  ProgramPtr known = programs_.find(plan.key);
  // An offset that has moved in one form of a program will move in the others.
  if (const auto family = known ? nullptr : families_.find(plan.family)) known = programs_.find(family->back());
  std::vector<bool> baked(plan.slots.size());
  for (size_t slot = 0; slot < baked.size(); ++slot) {
    baked[slot] = known ? stays_baked(*known, plan, slot) : plan.slots[slot].is_offset;
  }
  return baked;
}

ProgramPtr Catalog::program_for(const Plan& plan) {
  ProgramPtr known = programs_.find(plan.key);
  if (!known || !suits(*known, plan)) {
    std::vector<bool> baked = baking_for(plan);
    const ir::FunctionPtr exact = link(plan, baked);
    // Linked ranks must first agree to pad.
    const bool may_pad = !plan.circle || this != &live();
    return make(plan, std::move(baked), may_pad ? draft(plan, exact) : Draft{exact});
  }
  if (known->padding && has_settled(known->padding->structure, plan.key)) {
    return make(plan, known->baked, {link(plan, known->baked)});
  }
  if (this == &live()) ++counters.cache_hits;
  return known;
}

ProgramPtr Catalog::program_for(const Plan& plan, std::vector<bool> baked, const Draft* padded) {
  ProgramPtr known = programs_.find(plan.key);
  if (!known || known->baked != baked || !suits(*known, plan) ||
      known->shared_as != (padded ? padded->key : ir::Hash())) {
    const Draft chosen = padded ? *padded : Draft{link(plan, baked)};
    return make(plan, std::move(baked), chosen);
  }
  ++counters.cache_hits;
  return known;
}

std::shared_ptr<const Catalog::Draft> Catalog::draft_for(const Plan& plan, const std::vector<bool>& baked) {
  ir::Hash key = plan.key;
  for (size_t slot = 0; slot < baked.size(); ++slot) {
    if (baked[slot]) key.add(slot).add(plan.scalars[slot]);
  }
  std::shared_ptr<const Draft> found = drafts_.find(key);
  if (!found || found->floor != buckets_.floor_of(found->structure)) {
    Draft made = draft(plan, link(plan, baked));
    if (!made.padding) made.function = nullptr;
    const size_t weight = made.function ? 1 + made.function->nodes().size() / kNodesInAUnit : 1;
    found = drafts_.put(key, std::make_shared<const Draft>(std::move(made)), weight);
  }
  if (!found->padding || !has_settled(found->structure, plan.key)) return found;
  return std::make_shared<const Draft>(Draft{.structure = found->structure});
}

Catalog::Draft Catalog::draft(const Plan& plan, const ir::FunctionPtr& exact) {
  Draft result{.function = exact, .structure = exact->structure(), .floor = buckets_.floor_of(exact->structure())};
  std::optional<Buckets::Fitted> fitted = mode == Mode::Fused ? buckets_.fit(*exact) : std::nullopt;
  if (!fitted) return result;
  const auto text = [&] {
    return ir::Module(*exact, {.donations = plan.form.donations, .for_tpu = runs_on_tpu()}).text();
  };
  if (!plan.circle && is_bundled(text)) return result;
  result.function = std::move(fitted->function);
  result.key = result.function->hash();
  result.donations = plan.form.donations;
  for (size_t input = 0; input < result.donations.size(); ++input) {
    // Whether a batch and a result have one type is chance, and must not make another executable.
    int32_t& heir = result.donations[input];
    if (heir >= 0 && (!fitted->padding.inputs[input].empty() || !fitted->padding.outputs[heir].empty())) heir = -1;
    result.key.add(heir);
  }
  if (plan.circle) result.key.add(plan.circle->hash);
  result.padding = std::move(fitted->padding);
  return result;
}

ProgramPtr Catalog::make(const Plan& plan, std::vector<bool> baked, const Draft& draft) {
  const auto program = std::make_shared<Program>();
  program->form = plan.form;
  program->scalars = plan.scalars;
  program->baked = std::move(baked);
  if (plan.circle && plan.circle->is_wired) program->devices = plan.circle->slice.devices;
  program->takes_scalars = std::ranges::count(program->baked, false) > 0;
  program->padding = draft.padding;
  program->shared_as = draft.key;
  const size_t nodes = draft.function->nodes().size();
  const size_t weight = 1 + nodes / kNodesInAUnit + (this == &live() ? units_of_mappings(nodes) : 0);
  bool is_new = true;
  if (draft.padding) {
    ProgramPtr shared = padded_.find(draft.key);
    is_new = !shared;
    if (shared && this == &live()) ++counters.cache_hits;
    if (!shared) {
      const auto first = std::make_shared<Program>();
      first->form.donations = draft.donations;
      first->devices = program->devices;
      build_(*first, *draft.function);
      shared = padded_.put(draft.key, first, weight);
    }
    program->compilation = shared->compilation;
    program->number = shared->number;
  } else {
    build_(*program, *draft.function);
  }
  if (is_new && this == &live()) diagnose(plan, *program);

  std::vector<ir::Hash> forms;
  if (const auto family = families_.find(plan.family)) forms = *family;
  std::erase(forms, plan.key);
  if (forms.size() == kFormsRemembered) forms.erase(forms.begin());
  forms.push_back(plan.key);
  families_.put(plan.family, std::make_shared<const std::vector<ir::Hash>>(std::move(forms)));
  return programs_.put(plan.key, program, draft.padding ? 1 : weight);
}

bool Catalog::has_settled(const ir::Hash& structure, const ir::Hash& key) {
  const auto latest = streaks_.find(structure);
  const int64_t count = latest && latest->first == key ? latest->second + 1 : 0;
  streaks_.put(structure, std::make_shared<const std::pair<ir::Hash, int64_t>>(key, count));
  return count >= kLaunchesToSettle;
}

void Catalog::forget(const Plan& plan) {
  const ProgramPtr program = programs_.find(plan.key);
  if (program && program->padding) {
    buckets_.refuse(program->padding->structure);
    padded_.erase(program->shared_as);
    drafts_.clear();
  }
  programs_.erase(plan.key);
}

void Catalog::clear() {
  programs_.clear();
  padded_.clear();
  drafts_.clear();
  streaks_.clear();
  buckets_.clear();
  forget_diagnoses();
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
