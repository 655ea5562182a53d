#include "engine/queue.h"

#include <algorithm>
#include <bit>

#include "engine/loops.h"
#include "engine/rehearsal.h"
#include "engine/runtime.h"
#include "engine/trace.h"
#include "engine/transfer.h"

namespace torchtpu::engine {
namespace {

// A queue with no loop in it is cut at this length. A training step of a 70B model has about a third as many calls.
constexpr size_t kLongestQueue = 1 << 16;

// A loop's turns are launched in groups of about this many calls: enough to hide a launch, and quick to compile.
constexpr size_t kCallsInLoopProgram = 256;

// The same on every device, so that a rehearsal cuts where the real run will.
constexpr int64_t kMostPendingUploads = int64_t{1} << 30;

constexpr size_t kLossesKept = 3;

void refuse_stale_placeholder(const Value& value) {
  TORCH_CHECK(!value.is_placeholder || is_rehearsing_without_data(),
              "this tensor was made in torch.tpu.rehearse() and holds no data; make it again outside the rehearsal, or "
              "rehearse with run=True");
}

}  // namespace

Queue& Queue::of(c10::DeviceIndex device) {
  check_device(device);
  static const auto& queues = *[] {
    auto* all = new std::vector<Queue*>;
    for (c10::DeviceIndex index = 0; index < device_count(); ++index) all->push_back(new Queue(index));
    after_each_compile(advance_all);
    return all;
  }();
  return *queues[device];
}

void Queue::advance_all() {
  for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
    Queue& queue = of(index);
    const std::scoped_lock lock(queue.mutex_);
    queue.executor_.advance();
  }
}

ValueList Queue::record(Call&& call) {
  call.outputs.reserve(call.function->results().size());
  for (const ir::Id result : call.function->results()) {
    call.outputs.push_back(c10::make_intrusive<Value>(call.function->type(result), device_));
  }
  ValueList outputs = call.outputs;
  const std::scoped_lock lock(mutex_);
  for (const ValuePtr& input : call.inputs) {
    TORCH_CHECK(!input->trace, "a tensor that a decomposition made for itself was used outside it");
    refuse_stale_placeholder(*input);
  }
  if (creates_state_ && call.inputs.empty()) {
    executor_.submit({std::move(call)});
    return outputs;
  }
  // A step always gives its loss, so that looking at it only now and then makes no second program.
  for (size_t i = 0; call.phase == Phase::Forward && i < outputs.size(); ++i) {
    if (outputs[i]->type.rank() > 0 || !ir::is_float(outputs[i]->type.dtype)) continue;
    if (losses_.size() == kLossesKept) losses_.erase(losses_.begin());
    losses_.push_back(outputs[i]);
  }
  calls_.push_back(std::move(call));
  if (calls_.size() >= next_look_) look_due_ = true;
  return outputs;
}

void Queue::begin_step(bool first) {
  cut_due_ = false;
  creates_state_ = first;
}

void Queue::end_step() {
  cut_due_ = true;
  creates_state_ = false;
}

void Queue::isolate_op() {
  if (holds_backward_) return;
  flush();
  cut_due_ = true;
}

void Queue::note_upload(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  uploaded_ = calls_.empty() ? 0 : uploaded_ + bytes;
  if (uploaded_ > kMostPendingUploads) cut_due_ = true;
}

void Queue::begin_op(Phase phase) {
  if (cut_due_ || (phase == Phase::Forward && holds_backward_)) flush();
  if (look_due_) {
    const std::scoped_lock lock(mutex_);
    look_due_ = false;
    recall(nullptr);
    launch_initializers();
    launch_loop();
    next_look_ = std::clamp(2 * calls_.size(), kFirstLook, kLongestQueue);
    if (calls_.size() >= kLongestQueue) launch_all();
  }
  if (phase == Phase::Backward && !holds_backward_) {
    holds_backward_ = true;
    creates_state_ = false;  // An optimizer that raised never ended its step.
  }
}

void Queue::flush() {
  const std::scoped_lock lock(mutex_);
  launch_all();
}

std::shared_ptr<const Launch> Queue::fence() {
  std::unique_lock lock(mutex_);
  launch_all(/*is_read=*/true);
  executor_.catch_up(lock);
  return executor_.latest();
}

void Queue::synchronize() {
  Trace::forbid();
  std::unique_lock lock(mutex_);
  launch_all(/*is_read=*/true);
  executor_.wait(lock);
  executor_.raise_error();
}

void Queue::catch_up() {
  std::unique_lock lock(mutex_);
  executor_.catch_up(lock);
}

void Queue::drain() {
  std::unique_lock lock(mutex_);
  executor_.wait(lock);
}

void Queue::download(const ValuePtr& value, std::span<std::byte> host) {
  Trace::forbid();
  ++counters.host_reads;
  std::unique_lock lock(mutex_);
  launch_for(*value);
  wait_for(*value, lock);
  if (!value->buffer) return fill_as_placeholder(value->type, host);
  lock.unlock();
  try {
    value->buffer.download(host, value->type.stored_shape().size()).await();
  } catch (const pjrt::Error& error) {
    raise(device_, error, "cannot read the tensor; a program that it depends on may have failed");
  }
}

ValuePtr Queue::copy_to(const ValuePtr& value, c10::DeviceIndex device) {
  Trace::forbid();
  std::unique_lock lock(mutex_);
  launch_for(*value);
  executor_.catch_up(lock);
  // A read on the other device would not learn of a check that fails on this one.
  if (!value->buffer || executor_.may_fail_a_check()) wait_for(*value, lock);
  ValuePtr copy = c10::make_intrusive<Value>(value->type, device);
  copy->is_placeholder = value->is_placeholder;
  try {
    copy->settle(value->buffer ? value->buffer.copy_to(client().devices()[device]) : pjrt::Buffer(), "a copy");
  } catch (const pjrt::Error& error) {
    raise(device, error, "a copy between tpu devices failed");
  }
  return copy;
}

// Afterwards `value` has a buffer, or is a placeholder.
void Queue::wait_for(const Value& value, std::unique_lock<std::mutex>& lock) {
  executor_.wait(lock);
  executor_.raise_error();
  // It ran out of memory, and another thread was told.
  while (value.stage == Value::Stage::Deferred) {
    launch_all(/*is_read=*/true, &value);
    executor_.wait(lock);
    executor_.raise_error();
  }
  if (value.failure) std::rethrow_exception(value.failure);
  TORCH_CHECK(value.is_resident(), "this tensor was made within a trace, or lost to an earlier error");
  refuse_stale_placeholder(value);
}

void Queue::launch_for(const Value& value) {
  if (value.stage != Value::Stage::Launched || std::ranges::any_of(calls_, &Call::must_check)) {
    launch_all(/*is_read=*/true, &value);
  }
}

void Queue::launch_all(bool is_read, const Value* wanted) {
  const bool is_step = holds_backward_ && cut_due_;
  if (!holds_backward_) losses_.clear();
  cut_due_ = look_due_ = holds_backward_ = false;
  next_look_ = kFirstLook;
  recall(wanted);
  launch_initializers();
  if (calls_.size() >= 2 * kCallsInLoopProgram) launch_loop();
  if (!calls_.empty()) {
    is_step ? executor_.submit_step(take(calls_.size()), is_read, wanted) : executor_.submit(take(calls_.size()));
  }
  losses_.clear();
}

// As one program they would take minutes to compile, and hold all their random bits at once. Apart, like layers share
// their programs, and the first step is the same program as the second.
void Queue::launch_initializers() {
  size_t taken = 0;
  for (const size_t place : find_initializers(calls_)) {
    executor_.submit(take(place + 1 - std::exchange(taken, place + 1)));
  }
}

// Leaves the last turn pending, since the values that it drops are still alive in the user's variables.
void Queue::launch_loop() {
  const std::optional<Loop> loop = find_loop(calls_);
  if (!loop) return;
  losses_.clear();
  const size_t group = std::bit_floor(std::max<size_t>(kCallsInLoopProgram / loop->period, 1));
  executor_.submit(take(loop->start));
  for (size_t turns = loop->turns; turns > group; turns -= group) executor_.submit(take(group * loop->period));
}

void Queue::recall(const Value* wanted) {
  Calls recalled = executor_.recall(calls_, wanted);
  if (!recalled.empty()) executor_.submit(std::move(recalled));
}

Calls Queue::take(size_t count) {
  uploaded_ = 0;
  Calls run;
  if (count == calls_.size()) {
    run.reserve(count);
    std::swap(run, calls_);
  } else {
    const auto end = calls_.begin() + static_cast<ptrdiff_t>(count);
    run.assign(std::make_move_iterator(calls_.begin()), std::make_move_iterator(end));
    calls_.erase(calls_.begin(), end);
  }
  return run;
}

}  // namespace torchtpu::engine
