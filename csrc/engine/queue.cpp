#include "engine/queue.h"

#include <algorithm>
#include <bit>

#include "engine/loops.h"
#include "engine/runtime.h"
#include "engine/trace.h"
#include "engine/transfer.h"

namespace torchtpu::engine {
namespace {

// A queue with no loop in it is cut at this length. A training step of a 70B model has about a third as many calls.
constexpr size_t kLongestQueue = 1 << 16;

// A loop's turns are launched in groups of about this many calls: enough to hide a launch, and quick to compile.
constexpr size_t kCallsInLoopProgram = 256;

}  // namespace

Queue& Queue::of(c10::DeviceIndex device) {
  check_device(device);
  static const auto& queues = *[count = device_count()] {
    auto* all = new std::vector<Queue*>;
    for (c10::DeviceIndex index = 0; index < count; ++index) all->push_back(new Queue(index));
    return all;
  }();
  return *queues[device];
}

ValueList Queue::record(Call call) {
  for (const ValuePtr& input : call.inputs) {
    TORCH_CHECK(!input->trace, "a tensor that a decomposition made for itself was used outside it");
  }
  for (const ir::Id result : call.function->results()) {
    call.outputs.push_back(c10::make_intrusive<Value>(call.function->type(result), device_));
  }
  ValueList outputs = call.outputs;
  const std::scoped_lock lock(mutex_);
  calls_.push_back(std::move(call));
  if (calls_.size() >= next_look_) look_due_ = true;
  return outputs;
}

void Queue::begin_op(Phase phase) {
  if (cut_due_ || (phase == Phase::Forward && holds_backward_)) flush();
  if (look_due_) {
    const std::scoped_lock lock(mutex_);
    look_due_ = false;
    launch_loop();
    next_look_ = std::clamp(2 * calls_.size(), kFirstLook, kLongestQueue);
    if (calls_.size() >= kLongestQueue) launch_all();
  }
  if (phase == Phase::Backward && !holds_backward_) holds_backward_ = true;
}

void Queue::flush() {
  const std::scoped_lock lock(mutex_);
  launch_all();
}

std::shared_ptr<const Launch> Queue::fence() {
  const std::scoped_lock lock(mutex_);
  launch_all();
  return running_.empty() ? nullptr : running_.back();
}

void Queue::synchronize() {
  Trace::forbid();
  std::unique_lock lock(mutex_);
  launch_all();
  wait_and_raise(std::move(lock));
}

void Queue::drain() {
  const std::scoped_lock lock(mutex_);
  for (const auto& launch : running_) launch->outcome();
}

void Queue::download(const ValuePtr& value, std::span<std::byte> host) {
  Trace::forbid();
  ++counters.host_reads;
  std::unique_lock lock(mutex_);
  launch_for(*value);
  wait_and_raise(std::move(lock));
  if (value->failure) std::rethrow_exception(value->failure);
  try {
    value->buffer.download(host, value->type.shape.size()).await();
  } catch (const pjrt::Error& error) {
    raise(error, "the tensor is invalid, because a program that it depends on failed");
  }
}

ValuePtr Queue::copy_to(const ValuePtr& value, c10::DeviceIndex device) {
  Trace::forbid();
  std::unique_lock lock(mutex_);
  launch_for(*value);
  // A read on the other device would not learn of a check that fails on this one.
  if (unraised_ || std::ranges::any_of(running_, &Launch::has_checks)) wait_and_raise(std::move(lock));
  ValuePtr copy = c10::make_intrusive<Value>(value->type, device);
  copy->failure = value->failure;
  if (!copy->failure) copy->buffer = value->buffer.copy_to(client().devices()[device]);
  return copy;
}

void Queue::launch_for(const Value& value) {
  const auto has_check = [](const Call& call) { return !call.function->checks().empty(); };
  if (value.is_pending() || std::ranges::any_of(calls_, has_check)) launch_all();
}

void Queue::launch_all() {
  if (calls_.size() >= 2 * kCallsInLoopProgram) launch_loop();
  launch_prefix(calls_.size());
  cut_due_ = look_due_ = holds_backward_ = false;
  next_look_ = kFirstLook;
}

// Leaves the last turn pending, since the values that it drops are still alive in the user's variables.
void Queue::launch_loop() {
  const std::optional<Loop> loop = find_loop(calls_);
  if (!loop) return;
  const size_t group = std::bit_floor(std::max<size_t>(kCallsInLoopProgram / loop->period, 1));
  launch_prefix(loop->start);
  for (size_t turns = loop->turns; turns > group; turns -= group) launch_prefix(group * loop->period);
}

void Queue::launch_prefix(size_t count) {
  launch(std::span(calls_).first(count));
  calls_.erase(calls_.begin(), calls_.begin() + static_cast<ptrdiff_t>(count));
}

// A program that cannot start is halved until the call at fault stands alone, so that only its dependants are lost.
void Queue::launch(std::span<Call> run) {
  const Plan plan(run);
  try {
    if (!plan.calls.empty()) running_.push_back(std::make_shared<const Launch>(device_, plan));
  } catch (const std::exception& error) {
    if (plan.calls.size() == 1) {
      fail(*plan.calls[0], error);
    } else {
      const auto half = static_cast<size_t>(plan.calls[plan.calls.size() / 2] - run.data());
      launch(run.first(half));
      launch(run.subspan(half));
    }
  }
  for (Call& call : run) {
    call.inputs.clear();
    call.outputs.clear();
  }
  reap();
}

void Queue::fail(const Call& call, const std::exception& error) {
  try {
    raise(error, c10::str(call.site.op, "() failed on the tpu device, and tensors that depend on it are invalid"));
  } catch (const c10::Error&) {
    for (const ValuePtr& output : call.outputs) output->failure = std::current_exception();
    if (!unraised_) unraised_ = std::current_exception();
  }
}

void Queue::reap() {
  for (; !running_.empty() && running_.front()->is_done(); running_.pop_front()) {
    if (!unraised_) unraised_ = running_.front()->outcome();
  }
}

void Queue::wait_and_raise(std::unique_lock<std::mutex> lock) {
  const auto running = running_;
  lock.unlock();
  for (const auto& launch : running) launch->outcome();
  lock.lock();
  reap();
  if (unraised_) std::rethrow_exception(std::exchange(unraised_, nullptr));
}

}  // namespace torchtpu::engine
