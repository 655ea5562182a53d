#include "engine/queue.h"

#include <algorithm>
#include <bit>

#include "engine/loops.h"
#include "engine/notices.h"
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

// A whole step that another rank waits for is launched after this much silence. Half a step takes more patience.
constexpr std::chrono::milliseconds kPause{50};
constexpr std::chrono::seconds kLongestKeptWaiting{10};

void note_cut(const char* why, const char* line = nullptr) {
  if (explaining) post({"cut", why, line});
}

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

void Queue::for_each(c10::function_ref<void(Queue&)> visit) {
  for (c10::DeviceIndex device = 0; device < device_count(); ++device) visit(of(device));
}

void Queue::advance_all() {
  for_each([](Queue& queue) {
    const std::scoped_lock lock(queue.mutex_);
    queue.executor_.advance();
    queue.gate_.advance();
    queue.call_back();
  });
}

void Queue::tend(bool is_tick) {
  const std::scoped_lock lock(mutex_);
  gate_.advance();
  executor_.reap();
  if (is_tick) {
    launch_if_awaited();
    gate_.relieve();
  }
  call_back();
}

// An issued collective must complete, whatever this rank's host does next.
void Queue::launch_if_awaited() {
  const Gate::Clock::time_point now = Gate::Clock::now();
  if (std::exchange(seen_calls_, calls_.size()) != calls_.size() || collectives_.empty()) idle_since_ = now;
  if (rehearsing) return;
  Gate::Clock::time_point since = Gate::Clock::time_point::max();
  for (const auto& collective : collectives_) {
    since = std::min(since, collective->team->liaison->awaited_since(collective->seat).value_or(since));
  }
  if (since > now) return;
  if (cut_due_ && now - idle_since_ > kPause) return launch_all(cut_due_);
  if (now - idle_since_ < Gate::patience(calls_.size()) && now - since < kLongestKeptWaiting) return;
  // Cut where a collective would be isolated anyway, so that a stall anywhere gives programs from one small set.
  note_cut("another rank that waits for a collective");
  recall(nullptr);
  gate_.submit(take(calls_.rend() - std::find_if(calls_.rbegin(), calls_.rend(), links)), Gate::Kind::Unfused);
}

void Queue::call_back() {
  while (!callbacks_.empty() && gate_.has_passed(callbacks_.front().first) && !executor_.is_waiting()) {
    const std::function<void()> callback = std::move(callbacks_.front().second);
    callbacks_.pop_front();
    const std::shared_ptr<const Launch> launch = executor_.latest();
    launch ? launch->on_done(callback) : callback();
  }
}

ValueList Queue::record(Call&& call) {
  call.outputs.reserve(call.function->results().size());
  for (const ir::Id result : call.function->results()) {
    call.outputs.push_back(c10::make_intrusive<Value>(call.function->type(result), device_));
  }
  ValueList outputs = call.outputs;
  if (mode == Mode::Debug) call.site.watcher = std::this_thread::get_id();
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
  if (call.collective) collectives_.push_back(call.collective);
  calls_.push_back(std::move(call));
  if (calls_.size() >= next_look_) look_due_ = true;
  return outputs;
}

void Queue::begin_step(bool first) {
  cut_due_ = cut_line_ = nullptr;
  creates_state_ = first;
}

void Queue::end_step(const char* line) {
  cut_due_ = "the end of a step";
  cut_line_ = line;
  creates_state_ = false;
}

void Queue::isolate_op() {
  if (holds_backward_) return;
  flush("the start of a compiled decoder");
  cut_due_ = "the end of a compiled decoder";
}

void Queue::note_upload(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  uploaded_ = calls_.empty() ? 0 : uploaded_ + bytes;
  if (uploaded_ > kMostPendingUploads) cut_due_ = "the cap on pending uploads";
}

void Queue::begin_op(Phase phase) {
  flush_if_due();
  if (phase == Phase::Forward && holds_backward_) flush("a forward pass after a backward pass");
  if (look_due_) {
    const std::scoped_lock lock(mutex_);
    look_due_ = false;
    recall(nullptr);
    launch_initializers();
    launch_loop();
    next_look_ = std::clamp(2 * calls_.size(), kFirstLook, kLongestQueue);
    if (calls_.size() >= kLongestQueue) launch_all("the cap on pending ops");
    may_be_ahead_ = executor_.is_waiting();
  }
  if (may_be_ahead_) {
    std::unique_lock lock(mutex_);
    executor_.keep_pace(lock);
    may_be_ahead_ = false;
  }
  if (phase == Phase::Backward && !holds_backward_) {
    holds_backward_ = true;
    creates_state_ = false;  // An optimizer that raised never ended its step.
  }
}

void Queue::flush_if_due() {
  if (const char* why = cut_due_) flush(why);
}

void Queue::flush(const char* why) {
  std::unique_lock lock(mutex_);
  launch_all(why);
  if (executor_.is_waiting()) may_be_ahead_ = true;
  gate_.wait(lock, [&] { return !gate_.is_full(); });
}

void Queue::when_done(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  launch_all("an event", /*is_read=*/true);
  executor_.catch_up(lock);
  callbacks_.emplace_back(gate_.mark(), std::move(callback));
  call_back();
}

bool Queue::is_done() {
  std::unique_lock lock(mutex_);
  launch_all("a query of a stream", /*is_read=*/true);
  executor_.catch_up(lock);
  gate_.note_poll();
  return gate_.is_empty() && (!executor_.latest() || executor_.latest()->is_done());
}

void Queue::note_poll() {
  const std::scoped_lock lock(mutex_);
  gate_.note_poll();
}

void Queue::synchronize(bool with_collectives) {
  Trace::forbid();
  std::unique_lock lock(mutex_);
  launch_all("a synchronization", /*is_read=*/true);
  if (with_collectives) wait_at_gate(lock);
  executor_.wait(lock);
  raise_unseen(device_);
}

void Queue::complete_op() {
  std::unique_lock lock(mutex_);
  launch_all("Debug mode", /*is_read=*/true);
  executor_.wait(lock);
  raise_watched(device_);
}

// Copies of the calls, whose results nothing holds, leave only what the checks need: seldom more than a few indices.
bool Queue::launch_checks() {
  const std::scoped_lock lock(mutex_);
  if (!rehearsing && collectives_.empty() && std::ranges::any_of(calls_, &Call::must_check)) {
    Calls copies = calls_;
    ska::flat_hash_map<const Value*, ValuePtr> twins;
    for (Call& copy : copies) {
      for (ValuePtr& input : copy.inputs) {
        if (const auto twin = twins.find(input.get()); twin != twins.end()) input = twin->second;
      }
      for (ValuePtr& output : copy.outputs) {
        output = twins[output.get()] = c10::make_intrusive<Value>(output->type, device_);
      }
    }
    twins.clear();
    for (Call& call : calls_) call.ignores_checks = true;
    drop_dead_calls(copies);
    if (Calls recalled = executor_.recall(copies, nullptr); !recalled.empty()) executor_.submit(std::move(recalled));
    gate_.submit(std::move(copies));
  }
  return executor_.may_fail_a_check();
}

void Queue::wait_at_gate(std::unique_lock<std::mutex>& lock) {
  const uint64_t mark = gate_.mark();
  gate_.wait(lock, [&] { return gate_.has_passed(mark); });
}

bool Queue::wait_for(const Progress& progress, Gate::Clock::time_point deadline, bool raises) {
  std::unique_lock lock(mutex_);
  if (std::ranges::any_of(collectives_, [&](const auto& pending) { return pending->progress.get() == &progress; })) {
    launch_all("a wait for a collective");
  }
  if (rehearsing) return true;
  gate_.note_poll();
  if (!gate_.wait(lock, [&] { return progress.launch || progress.failure; }, nullptr, deadline)) return false;
  if (!raises) return progress.failure || progress.launch->is_done();
  if (progress.launch) executor_.wait(lock);
  raise_if_tainted(progress.failure);
  if (progress.verdict->is_lost) raise_if_tainted(progress.verdict->taint(0));
  return true;
}

void Queue::synchronize_with(const Team& team) {
  finish_collectives(&team);
  synchronize(/*with_collectives=*/false);
}

void Queue::finish_collectives(const Team* team) {
  std::unique_lock lock(mutex_);
  if (!collectives_.empty()) launch_all("a wait for a collective");
  team ? void(gate_.wait(lock, [&] { return !gate_.holds(*team); })) : wait_at_gate(lock);
  executor_.wait(lock);
}

void Queue::catch_up() {
  std::unique_lock lock(mutex_);
  executor_.catch_up(lock);
}

void Queue::drain() {
  std::unique_lock lock(mutex_);
  executor_.wait(lock);
}

void Queue::download(const ValuePtr& value, std::span<std::byte> host, bool overtakes, Extent used) {
  Trace::forbid();
  ++counters.host_reads;
  std::unique_lock lock(mutex_);
  launch_for(*value);
  if (explaining)
    post({"read", c10::str(c10::getDtypeNames(value->type.dtype).first, c10::IntArrayRef(value->type.shape))});
  wait_for(*value, lock, overtakes);
  raise_if_tainted(read_through({Window::Kind::Sparse, used}, value->taint()));
  if (!value->buffer) return fill_as_placeholder(value->type, host);
  try {
    engine::download(*value, host, lock);
  } catch (const pjrt::Error& error) {
    raise(device_, error, "cannot read the tensor; a program that it depends on may have failed");
  }
}

void Queue::expect_valid(const ValuePtr& value) {
  Trace::forbid();
  std::unique_lock lock(mutex_);
  launch_for(*value);
  wait_for(*value, lock);
  raise_if_tainted(value->taint());
}

ValuePtr Queue::copy_to(const ValuePtr& value, c10::DeviceIndex device) {
  Trace::forbid();
  std::unique_lock lock(mutex_);
  launch_for(*value);
  executor_.catch_up(lock);
  // The other device cannot wait for a verdict of this one.
  const Verdict* verdict = value->verdict.get();
  if (!value->buffer || value->is_lost() || (verdict && verdict->is_suspect && !verdict->is_known)) {
    wait_for(*value, lock, /*overtakes=*/true);
  }
  ValuePtr copy = c10::make_intrusive<Value>(value->type, device);
  if (Taint taint = value->taint()) copy->verdict = verdict_of(std::move(taint));
  copy->is_placeholder = value->is_placeholder;
  copy->padded_shape = value->padded_shape;
  try {
    copy->settle(value->buffer ? value->buffer.copy_to(client().devices()[device]) : pjrt::Buffer(), "a copy");
  } catch (const pjrt::Error& error) {
    raise(device, error, "a copy between tpu devices failed");
  }
  return copy;
}

// Afterwards `value` has a buffer, or is a placeholder, and its taint is known.
void Queue::wait_for(const Value& value, std::unique_lock<std::mutex>& lock, bool overtakes) {
  gate_.wait(lock, [&] { return value.stage != Value::Stage::Held; }, &value);
  executor_.wait(lock, overtakes ? &value : nullptr);
  // While the lock was free, another thread may have deferred it, or recalled it and launched it again.
  const auto is_unsettled = [&] {
    if (value.verdict) return !value.verdict->is_known;
    return value.stage == Value::Stage::Deferred || (!value.is_resident() && executor_.is_waiting());
  };
  while (is_unsettled()) {
    if (value.stage == Value::Stage::Deferred) launch_all("a host read", /*is_read=*/true, &value);
    executor_.wait(lock);
  }
  if (value.is_lost() || value.stage == Value::Stage::Deferred) raise_if_tainted(value.taint());
  TORCH_CHECK(value.is_resident(), "this tensor was made within a trace, or lost to an earlier error");
  refuse_stale_placeholder(value);
}

void Queue::launch_for(const Value& value) {
  const bool is_on_its_way = value.stage == Value::Stage::Launched || value.stage == Value::Stage::Held;
  if (!is_on_its_way || std::ranges::any_of(calls_, &Call::must_check)) {
    launch_all("a host read", /*is_read=*/true, &value);
  }
}

void Queue::launch_all(const char* why, bool is_read, const Value* wanted) {
  // A read after the end of a step only brings its cut forward.
  const char* due = cut_due_;
  if (!calls_.empty()) note_cut(due ? due : why, cut_line_);
  const bool is_step = holds_backward_ && cut_due_;
  if (!holds_backward_) losses_.clear();
  cut_due_ = cut_line_ = nullptr;
  look_due_ = holds_backward_ = false;
  next_look_ = kFirstLook;
  recall(wanted);
  launch_initializers();
  if (calls_.size() >= 2 * kCallsInLoopProgram) launch_loop();
  if (!calls_.empty() && is_step && collectives_.empty() && gate_.is_empty()) {
    executor_.submit_step(take(calls_.size()), is_read, wanted);
  } else if (!calls_.empty()) {
    gate_.submit(take(calls_.size()), is_step ? Gate::Kind::Step : Gate::Kind::Run);
  }
  losses_.clear();
}

// As one program they would take minutes to compile, and hold all their random bits at once. Apart, like layers share
// their programs, and the first step is the same program as the second.
void Queue::launch_initializers() {
  size_t taken = 0;
  for (const size_t place : find_initializers(calls_)) {
    note_cut("the initialisation of a large model", calls_[place - taken].site.place.line);
    gate_.submit(take(place + 1 - std::exchange(taken, place + 1)));
  }
}

// Leaves the last turn pending, since the values that it drops are still alive in the user's variables.
void Queue::launch_loop() {
  const std::optional<Loop> loop = find_loop(calls_);
  if (!loop) return;
  losses_.clear();
  const size_t group = std::bit_floor(std::max<size_t>(kCallsInLoopProgram / loop->period, 1));
  note_cut("a loop that repeats", calls_[loop->start].site.place.line);
  gate_.submit(take(loop->start));
  for (size_t turns = loop->turns; turns > group; turns -= group) gate_.submit(take(group * loop->period));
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
  if (!collectives_.empty()) {
    collectives_.erase(collectives_.begin(), collectives_.begin() + std::ranges::count_if(run, links));
  }
  return run;
}

}  // namespace torchtpu::engine
