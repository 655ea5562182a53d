#include "device/storage/memo.h"

#include "engine/engine.h"

namespace torchtpu::device {
namespace {

struct Collisions {
  std::mutex mutex;
  std::vector<std::string> lines;
};

Collisions& collisions() {
  static auto& instance = *new Collisions;
  return instance;
}

void note_collision(const char* name, const std::string& finding) {
  const std::scoped_lock lock(collisions().mutex);
  collisions().lines.push_back(c10::str(name, ": the same key ", finding));
}

// All that a call depends on.
ir::Hash digest(const lower::Lowered& lowered) {
  ir::Hash hash;
  if (!lowered.function) return hash;
  const auto add_operands = [&](const std::vector<size_t>& operands) {
    hash.add(ir::Dims(operands.begin(), operands.end()));
  };
  hash.add(lowered.function->hash());
  add_operands(lowered.inputs);
  add_operands(lowered.assigned);
  for (const lower::ScalarSource& source : lowered.scalar_args)
    hash.add(source.kind).add(source.operand).add(source.must_fit.value_or(ir::DType::Undefined));
  hash.add(lowered.requirements.size());
  for (const lower::Requirement& requirement : lowered.requirements) add_operands(requirement.operands);
  for (const std::optional<lower::TensorMeta>& output : lowered.outputs)
    output.value_or(lower::TensorMeta()).add_to(hash.add(output.has_value()));
  return hash;
}

}  // namespace

void check_hit(const char* name, const lower::Lowered& kept, c10::function_ref<lower::Lowered()> rebuild) {
  try {
    if (digest(rebuild()) != digest(kept)) note_collision(name, "stands for two Functions");
  } catch (const std::exception& error) {
    // The key leaves out numbers that are data on purpose, and each call checks their range itself.
    if (kept.scalar_args.empty() && kept.requirements.empty())
      note_collision(name, c10::str("stands for a Function and for an error: ", error.what()));
  }
}

void check_hit(const char* name, const ir::FunctionPtr& kept, c10::function_ref<ir::FunctionPtr()> rebuild) {
  check_hit(name, lower::Lowered{.function = kept}, [&] { return lower::Lowered{.function = rebuild()}; });
}

std::vector<std::string> take_collisions() {
  const std::scoped_lock lock(collisions().mutex);
  return std::exchange(collisions().lines, {});
}

engine::ArrayPtr call_helper(c10::DeviceIndex device, const char* purpose, ir::Hash key,
                             c10::function_ref<ir::FunctionPtr()> make, engine::ArrayList inputs,
                             c10::SmallVector<uint64_t, 2> scalars, const engine::ViewRegion& region,
                             std::source_location caller) {
  static auto& memo = *new Memo<ir::FunctionPtr>(1 << 14);
  key.add(reinterpret_cast<uintptr_t>(caller.file_name())).add(caller.line());
  ir::FunctionPtr function = *memo.find_or_make(purpose, key, make);
  scalars.resize(function->scalar_args().size());
  engine::Call call{std::move(function), std::move(inputs), std::move(scalars), {purpose}};
  call.region = region;
  return std::move(engine::record(device, std::move(call))[0]);
}

}  // namespace torchtpu::device
