#include "engine/schedule/queue.h"

#include <algorithm>

#include "engine/base/notices.h"
#include "engine/base/settings.h"
#include "engine/base/sync_debug.h"
#include "engine/calls/trace.h"
#include "pjrt/api.h"

namespace torchtpu::engine {
namespace {

using Clock = Gate::Clock;

// If another rank waits, a whole step is cut once the host has recorded nothing for this long. Part of a step gets the
// gate's longer timeout, since a cut there costs new programs.
constexpr std::chrono::milliseconds kPause{50};
constexpr std::chrono::seconds kLongestKeptWaiting{10};

constexpr std::string_view kHostRead =
    "a host read, such as item(), cpu(), printing, a branch on a tensor or an op whose shape depends on data";

}  // namespace

void Queue::set_backend(Backend& backend) {
  const Lock lock(mutex_);
  executor_.backend = &backend;
}

void Queue::begin_op(Phase phase) {
  Lock lock(mutex_);
  // An optimizer that raised never ended its step.
  if (phase == Phase::Backward && !hints_.has_backward) is_in_first_step_ = false;
  std::vector<Segment> segments = cut_before_op(pending_, hints_, phase);
  if (segments.empty()) return;
  submit(segments);
  executor_.keep_pace(lock);
  gate_.wait(lock, [&] { return !gate_.is_full(); });
}

ArrayList Queue::record(Call&& call) {
  call.outputs.reserve(call.function->results().size());
  for (const ir::Id result : call.function->results()) {
    call.outputs.push_back(c10::make_intrusive<Array>(call.function->type(result), device_));
  }
  if (mode == Mode::Debug) call.site.waiting_thread = std::this_thread::get_id();
  const Lock lock(mutex_);
  for (const ArrayPtr& input : call.inputs) {
    TORCH_CHECK(!input->trace, "a tensor that a decomposition made for itself was used outside it");
    expect_data(*input);
  }
  call.makes_state = is_in_first_step_ && call.inputs.empty();
  return pending_.emplace_back(std::move(call)).outputs;
}

void Queue::begin_step(bool first) {
  const Lock lock(mutex_);
  hints_.step_end = {};
  is_in_first_step_ = first;
}

void Queue::end_step(const char* line) {
  const Lock lock(mutex_);
  hints_.step_end = {"the end of a step", line};
  is_in_first_step_ = false;
}

void Queue::merge_equal_state(ArrayList& arrays) {
  const Lock lock(mutex_);
  if (!is_in_first_step_) return;
  ska::flat_hash_map<const Array*, ir::Hash> recipes;
  for (const Call& call : pending_) {
    if (!call.makes_state || call.outputs.size() != 1) continue;
    ir::Hash& recipe = recipes[call.outputs[0].get()] = call.function->hash();
    for (const uint64_t scalar : call.scalars) recipe.add(scalar);
  }
  ska::flat_hash_map<ir::Hash, ArrayPtr, ir::Hash::Bucket> firsts;
  for (ArrayPtr& array : arrays) {
    if (const auto found = recipes.find(array.get()); found != recipes.end())
      array = firsts.emplace(found->second, array).first->second;
  }
}

void Queue::note_upload(int64_t bytes) {
  const Lock lock(mutex_);
  hints_.uploaded_bytes = pending_.empty() ? 0 : hints_.uploaded_bytes + bytes;
  executor_.note_upload(bytes);
}

void Queue::note_decoder() {
  Lock lock(mutex_);
  if (hints_.has_backward) return;
  flush(lock, "the start of a compiled decoder");
  hints_.step_end = {"the end of a compiled decoder"};
}

void Queue::submit(std::span<Segment> segments, std::optional<HostRead> read) {
  for (Segment& segment : segments) {
    if (explaining) post({"cut", segment.reason.text, segment.reason.line});
    gate_.submit(std::move(segment.calls), segment.is_training_step ? Gate::Kind::Step : Gate::Kind::Plain, read);
    // Or the results of all of a loop's turns would be on the device at once.
    if (&segment != &segments.back()) segment.pins.clear();
  }
}

void Queue::flush(Lock& lock, const char* why, std::optional<HostRead> read) {
  executor_.resume({}, read ? read->array : nullptr);
  std::vector<Segment> segments = cut_all(pending_, hints_, {why});
  submit(segments, read);
  if (!segments.empty()) executor_.keep_pace(lock);
}

void Queue::flush(const char* why) {
  Lock lock(mutex_);
  flush(lock, why);
  gate_.wait(lock, [&] { return !gate_.is_full(); });
}

void Queue::flush_step(const char* why) {
  Lock lock(mutex_);
  hints_ = {.step_end = {why}, .has_backward = true};
  flush(lock, why);
  gate_.wait(lock, [&] { return !gate_.is_full(); });
}

void Queue::flush_at_mark(Lock& lock, const char* why) {
  hints_.is_at_mark = true;
  executor_.resume({});
  std::vector<Segment> segments = cut_all(pending_, hints_, {why});
  const Lap lap = std::exchange(hints_.lap, {Lap::Stage::Marked, /*is_tallied=*/true});
  if (lap.has_misled() && lines_warned_of_.insert(lap.dropped_at).second) {
    post({"warning",
          "most of the work since the last synchronization or timed event was never computed, because nothing holds "
          "its results. To time it, keep the results until then, or use Strict mode",
          lap.dropped_at});
  }
  submit(segments, HostRead{});
  if (!segments.empty()) executor_.keep_pace(lock);
}

// A pending check is launched too, so that its failure is known by the end of the read.
void Queue::flush_for(Lock& lock, const Array& array) {
  const bool is_on_its_way = array.stage == Array::Stage::Submitted || array.stage == Array::Stage::AtGate;
  if (!is_on_its_way || std::ranges::any_of(pending_, &Call::must_check)) flush(lock, "a host read", HostRead{&array});
}

void Queue::advance(bool is_tick) {
  const Lock lock(mutex_);
  executor_.advance();
  gate_.advance();
  if (is_tick) {
    submit_if_awaited();
    gate_.break_stall();
  }
  call_back();
}

// An issued collective must complete, whatever this rank's host does next. This is the one cut that depends on time.
void Queue::submit_if_awaited() {
  const Clock::time_point now = Clock::now();
  if (std::exchange(pending_at_last_tick_, pending_.size()) != pending_.size() || pending_.empty()) idle_since_ = now;
  Clock::time_point since = Clock::time_point::max();
  for (const Call& call : pending_) {
    const auto& coordinator = call.collective ? call.collective->comm->coordinator : nullptr;
    if (coordinator) since = std::min(since, coordinator->awaited_since(call.collective->id).value_or(since));
  }
  if (since > now) return;
  if (hints_.step_end.text && now - idle_since_ > kPause) {
    std::vector<Segment> segments = cut_all(pending_, hints_, hints_.step_end);
    submit(segments);
  } else if (now - idle_since_ >= Gate::stall_timeout(pending_.size()) || now - since >= kLongestKeptWaiting) {
    // Each collective goes alone, so that the programs are the same wherever the host has stalled.
    Segment segment = cut_after_collectives(pending_);
    if (explaining) post({"cut", segment.reason.text});
    gate_.submit(std::move(segment.calls), Gate::Kind::Unfused);
  }
}

void Queue::wait_until_launched() {
  Lock lock(mutex_);
  executor_.wait_until_launched(lock);
}

void Queue::drain() {
  Lock lock(mutex_);
  executor_.wait_until_done(lock);
}

void Queue::when_done(std::function<void()> callback) {
  Lock lock(mutex_);
  flush_at_mark(lock, "an event");
  executor_.wait_until_launched(lock);
  callbacks_.emplace_back(gate_.mark(), std::move(callback));
  call_back();
}

void Queue::call_back() {
  for (; !callbacks_.empty() && gate_.has_passed(callbacks_[0].first) && !executor_.has_jobs();
       callbacks_.pop_front()) {
    const std::shared_ptr<const Launch> launch = executor_.latest();
    launch ? launch->on_ready(callbacks_[0].second) : callbacks_[0].second();
  }
}

bool Queue::is_done() {
  Trace::forbid("a query of a stream");
  Lock lock(mutex_);
  flush(lock, "a query of a stream", HostRead{});
  executor_.wait_until_launched(lock);
  gate_.note_poll();
  return gate_.is_empty() && (!executor_.latest() || executor_.latest()->is_ready());
}

void Queue::note_poll() {
  const Lock lock(mutex_);
  gate_.note_poll();
}

void Queue::synchronize(bool with_collectives) {
  Trace::forbid("a synchronization");
  Lock lock(mutex_);
  flush_at_mark(lock, "a synchronization");
  if (with_collectives) gate_.wait(lock, [&, mark = gate_.mark()] { return gate_.has_passed(mark); });
  executor_.wait_until_done(lock);
  raise_unseen(device_);
}

void Queue::complete_op() {
  Lock lock(mutex_);
  flush(lock, "Debug mode", HostRead{});
  executor_.wait_until_done(lock);
  raise_for_this_thread(device_);
}

// Copies of the calls, whose results nothing holds, leave only what the checks need: seldom more than a few indices.
bool Queue::launch_checks() {
  const Lock lock(mutex_);
  const bool is_plain = !executor_.backend->previews() && std::ranges::none_of(pending_, is_collective);
  if (is_plain && std::ranges::any_of(pending_, &Call::must_check)) {
    Calls copies = pending_;
    Replacements fresh;
    for (Call& call : pending_) {
      call.checks = Call::Checks::Made;
      for (const ArrayPtr& output : call.outputs)
        fresh[output.get()] = c10::make_intrusive<Array>(output->type, device_);
    }
    replace_arrays(copies, std::move(fresh));
    drop_dead_calls(copies);
    gate_.submit(std::move(copies));
  }
  return executor_.may_fail_a_check();
}

bool Queue::wait_for(const CollectiveStatus& status, Clock::time_point deadline, bool raises) {
  Lock lock(mutex_);
  const auto is_it = [&](const Call& call) { return call.collective && call.collective->status.get() == &status; };
  if (std::ranges::any_of(pending_, is_it)) flush(lock, "a wait for a collective");
  gate_.note_poll();
  if (!gate_.wait(lock, [&] { return status.launch || status.failure; }, nullptr, deadline)) return false;
  if (!raises) return status.failure || status.launch->is_ready();
  if (status.launch) executor_.wait_until_done(lock);
  raise_if_tainted(status.failure);
  if (status.validity->is_lost) raise_if_tainted(status.validity->taint(0));
  return true;
}

void Queue::finish_collectives(const Communicator* comm) {
  Lock lock(mutex_);
  if (std::ranges::any_of(pending_, is_collective)) flush(lock, "a wait for a collective");
  gate_.wait(lock, [&, mark = gate_.mark()] { return comm ? !gate_.holds(*comm) : gate_.has_passed(mark); });
  executor_.wait_until_done(lock);
}

void Queue::download(const ArrayPtr& array, std::span<std::byte> host, bool overtakes, ByteRange used) {
  Trace::forbid(kHostRead);
  announce_wait(kHostRead);
  ++counters.host_reads;
  Lock lock(mutex_);
  flush_for(lock, *array);
  if (explaining)
    post({"read", c10::str(c10::getDtypeNames(array->type.dtype).first, c10::IntArrayRef(array->type.shape))});
  wait_for_launch(lock, *array);
  const StagedDownload early = download_early(*executor_.backend, *array);
  wait_for(lock, *array, overtakes);
  raise_if_tainted(read_through({ViewRegion::Kind::Sparse, used}, array->taint()));
  Backend& backend = *executor_.backend;
  try {
    engine::download(backend, *array, host, early, lock);
  } catch (const pjrt::Error& error) {
    raise(backend, device_, error, "cannot read the tensor; a program that it depends on may have failed");
  }
}

void Queue::expect_valid(const ArrayPtr& array) {
  Trace::forbid(kHostRead);
  Lock lock(mutex_);
  flush_for(lock, *array);
  wait_for(lock, *array);
  raise_if_tainted(array->taint());
}

ArrayPtr Queue::copy_to(const ArrayPtr& array, c10::DeviceIndex device) {
  Trace::forbid("a copy between devices");
  Lock lock(mutex_);
  flush_for(lock, *array);
  executor_.wait_until_launched(lock);
  // The other device cannot wait for this one to find out whether the array is valid.
  const Validity* validity = array->validity.get();
  if (!array->buffer || array->is_lost() || (validity && validity->may_be_tainted && !validity->is_known)) {
    wait_for(lock, *array, /*overtakes=*/true);
  }
  ArrayPtr copy = c10::make_intrusive<Array>(array->type, device);
  if (Taint taint = array->taint()) copy->validity = validity_of(std::move(taint));
  copy->is_placeholder = array->is_placeholder;
  copy->padded_shape = array->padded_shape;
  try {
    copy->set_buffer(array->buffer ? executor_.backend->copy(*array->buffer, device) : nullptr, "a copy");
  } catch (const pjrt::Error& error) {
    raise(*executor_.backend, device, error, "a copy between tpu devices failed");
  }
  return copy;
}

void Queue::wait_for_launch(Lock& lock, const Array& array) {
  gate_.wait(lock, [&] { return array.stage != Array::Stage::AtGate; }, &array);
  if (!array.buffer) executor_.wait_until_launched(lock);
}

// Afterwards `array` has a buffer, or is a placeholder, and its taint is known.
void Queue::wait_for(Lock& lock, const Array& array, bool overtakes) {
  wait_for_launch(lock, array);
  executor_.wait_until_done(lock, overtakes ? &array : nullptr);
  // While the lock was free, another thread may have suspended it, or resumed it and launched it again.
  const auto is_unfinished = [&] {
    if (array.validity) return !array.validity->is_known;
    return array.stage == Array::Stage::Suspended || (!array.is_resident() && executor_.has_jobs());
  };
  while (is_unfinished()) {
    if (array.stage == Array::Stage::Suspended) flush(lock, "a host read", HostRead{&array});
    executor_.wait_until_done(lock);
  }
  if (array.is_lost() || array.stage == Array::Stage::Suspended) raise_if_tainted(array.taint());
  TORCH_CHECK(array.is_resident(), "this tensor was made within a trace, or lost to an earlier error");
  expect_data(array);
}

void Queue::expect_data(const Array& array) const {
  TORCH_CHECK(!array.is_placeholder || !executor_.backend->has_data(),
              "this tensor was made in torch.tpu.rehearse() and holds no data; make it again outside the rehearsal, or "
              "rehearse with run=True");
}

}  // namespace torchtpu::engine
