#include "engine/launch.h"

#include <c10/core/Allocator.h>

#include <algorithm>

#include "engine/interrupts.h"
#include "engine/rehearsal.h"
#include "engine/runtime.h"
#include "engine/timeline.h"
#include "engine/transfer.h"

namespace torchtpu::engine {

Launch::Launch(c10::DeviceIndex device, const Plan& plan, const Program& program)
    : device_(device),
      compilation_(program.compilation),
      first_(plan.calls.front()->site),
      last_(plan.calls.back()->site),
      call_count_(plan.calls.size()) {
  const Compiled& compiled = program.compilation.get();
  // A launch that runs out of memory midway loses all its outputs and donated inputs, so refuse a hopeless one here.
  int64_t needed = compiled.footprint.results + compiled.footprint.temporaries;
  for (const int64_t input : plan.kept) needed += plan.inputs[input]->type.bytes();
  if (needed > capacity(device) - resident_bytes(device) && !is_rehearsing_without_data()) {
    throw pjrt::Error(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                      c10::str("it needs ", c10::CachingAllocator::format_size(needed), " more"));
  }

  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(plan.inputs.size() + 1);
  const ir::Dims exact;
  for (Value* input : plan.inputs) {
    const ir::Dims& wanted = program.padding ? program.padding->inputs[arguments.size()] : exact;
    if (input->padded_shape != wanted) repad(*input, wanted);
    arguments.push_back(input->buffer.get());
  }
  pjrt::Buffer scalars;
  if (program.takes_scalars) {
    const std::vector<uint32_t> words = pack(plan);
    scalars = upload_buffer(device, {ir::DType::UInt32, {std::ssize(words)}}, words.data());
    arguments.push_back(scalars.get());
  }
  pjrt::Buffer sizes;
  if (program.padding) {
    sizes =
        upload_buffer(device, {ir::DType::Int, {std::ssize(program.padding->sizes)}}, program.padding->sizes.data());
    arguments.push_back(sizes.get());
  }

  const int64_t start = is_profiling() ? now_in_nanoseconds() : 0;
  auto run = compiled.executable.launch(client().devices()[device], arguments,
                                        plan.outputs.size() + (plan.check_count > 0), plan.kept);
  ++counters.launches;
  ++program.launches;
  done_ = std::move(run.done);
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    plan.outputs[i]->settle(std::move(run.results[i]), plan.makers[i]);
    if (program.padding) plan.outputs[i]->padded_shape = program.padding->outputs[i];
  }
  for (int64_t i = 0; i < std::ssize(plan.inputs); ++i) {
    if (plan.form.donations[i] >= 0 && !std::ranges::binary_search(plan.kept, i)) {
      in_use_.push_back(std::move(plan.inputs[i]->buffer));
    }
  }
  if (start > 0) note_launch(device, plan, compiled.name, start, done_);
  if (plan.check_count == 0) return;
  report_.resize(plan.check_count);
  try {
    report_arrived_ =
        in_use_.emplace_back(std::move(run.results.back())).download(std::as_writable_bytes(std::span(report_)), 1);
  } catch (const pjrt::Error&) {
    unread_ = std::current_exception();
  }
}

// The plugin writes into `report_` until the event is ready.
Launch::~Launch() {
  if (report_arrived_ && !pjrt::in_forked_child()) outcome();
}

bool Launch::is_done() const {
  try {
    return done_.is_ready() && (!report_arrived_ || report_arrived_.is_ready());
  } catch (const pjrt::Error&) {
    return true;  // Waiting for it will tell more.
  }
}

void Launch::wait() const {
  if (!is_done()) {
    const auto ended = std::make_shared<std::promise<void>>();
    const std::future<void> end = ended->get_future();
    try {
      on_done([ended] { ended->set_value(); });
    } catch (const pjrt::Error&) {
      ended->set_value();
    }
    wait_interruptibly([&](auto time) { return end.wait_for(time) == std::future_status::ready; });
  }
  outcome();
}

std::exception_ptr Launch::outcome() const {
  try {
    try {
      if (report_arrived_) report_arrived_.await();
      done_.await();
      if (unread_) std::rethrow_exception(unread_);
    } catch (const pjrt::Error& error) {
      raise_failure(error);
    }
    return nullptr;
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

void Launch::raise_failure(const pjrt::Error& error) const {
  std::string ops = "\n  It was " + describe(first_);
  if (call_count_ > 1) {
    ops = c10::str("\n  It was ", call_count_, " ops, from ", describe(first_), " to ", describe(last_),
                   "; set TORCH_TPU_LAUNCH_BLOCKING=1 to stop at the op itself");
  }
  raise(device_, error, "a program failed on the tpu device, and the tensors that it computed are invalid",
        ops + save_failed(compilation_.get().text));
}

void Launch::on_report(std::function<void()> callback) const {
  if (report_arrived_) report_arrived_.on_ready(std::move(callback));
}

bool Launch::has_failed_check() const {
  return std::ranges::any_of(report_, [](const auto& check) { return check[0] >= 0; });
}

std::optional<int64_t> Launch::offender(size_t check) const {
  return report_[check][0] >= 0 ? std::optional(report_[check][1]) : std::nullopt;
}

}  // namespace torchtpu::engine
