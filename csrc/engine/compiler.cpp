#include "engine/compiler.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "engine/link.h"
#include "engine/lru.h"
#include "engine/runtime.h"
#include "ir/printer.h"

namespace torchtpu::engine {
namespace {

// Each executable of the CPU plugin takes several memory mappings, and Linux allows a process 65,530.
constexpr size_t kCachedPrograms = 2048;

void dump(const std::string& text) {
  const char* folder = std::getenv("TORCH_TPU_DUMP_DIR");
  if (!folder || !*folder) return;
  static std::atomic<int> count{0};
  std::string name = std::to_string(100000 + count++).substr(1);
  name += c10::str('-', std::hex, ir::Hash().add(text).low, ".mlir");
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  std::ofstream file(std::filesystem::path(folder) / name);
  if (!(file << text << std::flush)) {
    TORCH_WARN_ONCE("cannot write programs to TORCH_TPU_DUMP_DIR=", folder);
  }
}

Program compile(const Plan& plan, std::vector<bool> baked) {
  const auto start = std::chrono::steady_clock::now();
  const std::string text = ir::print(*link(plan, baked), plan.donations);
  dump(text);
  pjrt::Executable executable = client().compile(text);
  ++counters.compiles;
  counters.compile_nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();

  const pjrt::Footprint footprint = executable.footprint().value_or(pjrt::Footprint{});
  const bool takes_scalars = std::ranges::count(baked, false) > 0;
  return {std::move(executable), std::move(baked), plan.scalars, takes_scalars,
          footprint.arguments + footprint.results + footprint.temporaries};
}

}  // namespace

std::shared_ptr<const Program> program_for(const Plan& plan) {
  static auto& cache = *new Lru<Program>(kCachedPrograms);
  auto known = cache.find(plan.key);
  // An offset stays a constant for as long as this program has only seen it with one value.
  std::vector<bool> baked(plan.slots.size());
  for (size_t i = 0; i < baked.size(); ++i) {
    baked[i] = known ? known->baked[i] && known->scalars[i] == plan.scalars[i] : plan.slots[i].is_offset;
  }
  if (!known || known->baked != baked) return cache.put(plan.key, compile(plan, std::move(baked)));
  ++counters.cache_hits;
  return known;
}

}  // namespace torchtpu::engine
