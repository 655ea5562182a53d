#include "engine/rehearsal.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "engine/collective.h"
#include "engine/runtime.h"
#include "engine/transfer.h"
#include "ir/flops.h"
#include "ir/literal.h"
#include "ir/printer.h"

namespace torchtpu::engine {
namespace {

// In elements. Masks are larger than any real-valued tensor that is worth computing.
constexpr int64_t kMostReals = 1 << 18;
constexpr int64_t kMostIntegers = 1 << 22;

struct Current {
  std::mutex mutex;
  std::shared_ptr<Rehearsal> rehearsal;
};

Current& the_current() {
  static auto& instance = *new Current;
  return instance;
}

// Generation ends by counting tokens that were never computed, so work goes on from made-up integers and scalars.
bool can_stand_in(const Value& value) {
  return !is_too_large_to_rehearse(value.type) && (!ir::is_inexact(value.type.dtype) || value.type.numel() == 1);
}

void give_buffer(Value& value) {
  std::vector<std::byte> host(value.type.bytes());
  fill_as_placeholder(value.type, host);
  value.buffer = upload_buffer(value.device, value.type, host.data());
}

}  // namespace

void Rehearsal::begin(bool has_data, std::vector<Value*> spared) {
  const std::scoped_lock lock(the_current().mutex);
  for (Value* value : spared) ++value->transient_references;
  the_current().rehearsal = std::make_shared<Rehearsal>(has_data, std::move(spared));
  rehearsing = true;
  rehearsing_without_data = !has_data;
}

void Rehearsal::end() {
  const std::scoped_lock lock(the_current().mutex);
  rehearsing = rehearsing_without_data = false;
  const std::shared_ptr<Rehearsal> ended = std::exchange(the_current().rehearsal, nullptr);
  for (Value* value : ended->spared_) --value->transient_references;
}

std::shared_ptr<Rehearsal> Rehearsal::current() {
  if (!rehearsing) return nullptr;
  const std::scoped_lock lock(the_current().mutex);
  return the_current().rehearsal;
}

Rehearsal::Rehearsal(bool has_data, std::vector<Value*> spared)
    : has_data_(has_data),
      spared_(std::move(spared)),
      catalog_(
          [this](Program& program, const ir::Function& function) {
            const std::vector<int32_t>& donations = program.form.donations;
            const ir::Module module(function, {donations, program.devices, targets_tpu != 0});
            Noted noted{module.text(), module.located_text(), function.nodes().size(), flops_of(function),
                        program.devices.size()};
            for (const ir::Id result : function.results()) noted.output_bytes += function.type(result).bytes();
            for (size_t i = 0; i < function.inputs().size(); ++i) {
              noted.input_bytes += function.inputs()[i].bytes();
              if (i < donations.size() && donations[i] >= 0) noted.output_bytes -= function.inputs()[i].bytes();
            }
            program.number = program_count_++;
            programs_.push_back(std::move(noted));
          },
          std::numeric_limits<size_t>::max()) {}

void Rehearsal::note(c10::DeviceIndex device, Calls& run) {
  drop_dead_calls(run);
  Plan plan(run);
  if (plan.calls.empty()) return;
  plan.join(circle_of(plan.calls));
  int64_t others = resident_bytes(device);
  for (const Value* input : plan.inputs) others -= input->type.bytes();
  // A value may be spared for several tensors that share it.
  ska::flat_hash_set<Value*> gone;
  for (Value* value : spared_) {
    if (value->device != device || c10::raw::intrusive_ptr::use_count(value) > value->transient_references) continue;
    if (gone.insert(value).second) others -= value->type.bytes();
  }
  const std::scoped_lock lock(mutex_);
  launches_.push_back({catalog_.program_for(plan)->number, others});
}

std::pair<std::vector<Rehearsal::Noted>, std::vector<Rehearsal::Launched>> Rehearsal::take() {
  const std::scoped_lock lock(mutex_);
  return {std::exchange(programs_, {}), std::exchange(launches_, {})};
}

void keep_only_small_work(Calls& run) {
  const auto lacks_data = [](const ValuePtr& value) { return value->is_resident() && !value->buffer; };
  const auto blocks = [&](const ValuePtr& value) {
    return is_too_large_to_rehearse(value->type) || (lacks_data(value) && !can_stand_in(*value));
  };
  for (Call& call : run) {
    if (call.touches_weights || std::ranges::any_of(call.inputs, blocks) || std::ranges::any_of(call.outputs, blocks)) {
      for (const ValuePtr& output : call.outputs) make_placeholder(*output, call.site.op);
      call.function.reset();
    } else if (std::ranges::any_of(call.inputs, [](const ValuePtr& input) { return input->is_placeholder; })) {
      call.ignores_checks = true;
      for (const ValuePtr& output : call.outputs) output->is_placeholder = true;
    }
  }
  std::erase_if(run, [](const Call& call) { return !call.function; });
  drop_dead_calls(run);
  for (const Call& call : run) {
    for (const ValuePtr& input : call.inputs) {
      if (lacks_data(input)) give_buffer(*input);
    }
  }
}

bool is_too_large_to_rehearse(const ir::Type& type) {
  return type.numel() > (ir::is_inexact(type.dtype) ? kMostReals : kMostIntegers);
}

void make_placeholder(Value& value, const char* op) {
  value.is_placeholder = true;
  value.settle({}, op);
}

void fill_as_placeholder(const ir::Type& type, std::span<std::byte> host) {
  std::ranges::fill(host, std::byte{0});
  if (type.numel() != 1 || !ir::is_float(type.dtype)) return;
  const uint64_t one = ir::encode(1, type.dtype);
  std::memcpy(host.data(), &one, host.size());
}

}  // namespace torchtpu::engine
