#include "engine/executor.h"

#include <algorithm>

#include "engine/interrupts.h"
#include "engine/rehearsal.h"
#include "engine/runtime.h"
#include "engine/transfer.h"
#include "ir/printer.h"

namespace torchtpu::engine {
namespace {

// How far the host runs ahead of the compiler.
constexpr size_t kMostWaitingCalls = 2048;
constexpr size_t kMostWaitingJobs = 128;

bool is_ready(const Program& program) {
  return program.compilation.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

bool reads_deferred(const Call& call) {
  return std::ranges::any_of(call.inputs, [](const ValuePtr& x) { return x->stage == Value::Stage::Deferred; });
}

// Later plans must come out the same whether or not this run has been launched by then.
void count_as_transient(const Calls& run, int change) {
  for (const Call& call : run) {
    for (const ValuePtr& input : call.inputs) input->transient_references += change;
    for (const ValuePtr& output : call.outputs) output->transient_references += change;
  }
}

// What only dead calls read may be large, and must be free before the launch.
void release_dead_calls(Calls& run, const Plan& plan) {
  auto live = plan.calls.begin();
  for (Call& call : run) {
    if (live != plan.calls.end() && *live == &call) {
      ++live;
    } else {
      call.inputs.clear();
      call.outputs.clear();
      call.ignores_checks = true;
    }
  }
}

std::string save(const Plan& plan) {
  try {
    const ir::FunctionPtr function = link(plan, std::vector<bool>(plan.slots.size(), true));
    return save_failed(ir::Module(*function, {.for_tpu = runs_on_tpu()}).located_text());
  } catch (const std::exception&) {
    return "";  // It failed before it had a text.
  }
}

}  // namespace

void Executor::submit(Calls run) {
  if (const std::shared_ptr<Rehearsal> rehearsal = Rehearsal::current()) {
    rehearsal->note(device_, run);
    if (!rehearsal->has_data()) keep_only_small_work(run);
    return launch_with_care(run);
  }
  Plan plan(run);
  start(std::move(run), std::move(plan));
}

void Executor::submit_step(Calls run, bool is_read, const Value* wanted) {
  if (Rehearsal::current()) return submit(std::move(run));
  Plan plan(run);
  const ProgramPtr lender = Catalog::live().lender_for(
      plan, [&](const Value& output) { return is_read && defers_outputs_ && &output != wanted; });
  if (!lender) return start(std::move(run), std::move(plan));

  if (!waiting_.empty()) {
    while (!waiting_.empty()) launch_front();
    return submit_step(std::move(run), is_read, wanted);
  }
  Calls rest = plan.adopt(lender->form);
  if (!try_launch(plan, *lender)) {
    rest.clear();
    return launch_with_care(run);
  }
  --lender->launches;
  ++lender->loans;
  ++counters.cache_hits;
  for (Call& call : rest) defer(std::move(call));
}

void Executor::start(Calls run, Plan plan) {
  if (plan.calls.empty()) return;
  release_dead_calls(run, plan);
  ProgramPtr program;
  try {
    program = Catalog::live().program_for(plan);
  } catch (const std::exception&) {
    while (!waiting_.empty()) launch_front();
    return launch_with_care(run);
  }
  if (waiting_.empty() && is_ready(*program)) {
    if (!try_launch(plan, *program)) launch_with_care(run);
    return;
  }
  for (Value* output : plan.outputs) output->stage = Value::Stage::Launched;
  count_as_transient(run, 1);
  waiting_calls_ += run.size();
  waiting_.push_back({std::move(run), std::move(plan), std::move(program)});
  advance();
}

bool Executor::try_launch(const Plan& plan, const Program& program) {
  const auto has_buffer = [](const Value* input) { return static_cast<bool>(input->buffer); };
  if (!std::ranges::all_of(plan.inputs, has_buffer)) return false;
  try {
    running_.emplace_back(device_, plan, std::make_shared<const Launch>(device_, plan, program));
  } catch (const std::exception&) {
    return false;
  }
  reap();
  return true;
}

bool Executor::is_ready_for(const Program& program) const { return waiting_.empty() && is_ready(program); }

const Inquiry& Executor::launch_exactly(const Plan& plan, const Program& program, Hearing hearing) {
  for (const Value* input : plan.inputs)
    TORCH_CHECK(input->buffer, "an earlier program did not give one of its inputs");
  reap();
  return running_.emplace_back(device_, plan, std::make_shared<const Launch>(device_, plan, program),
                               std::move(hearing));
}

Taint Executor::blame(const Call& call, const std::exception_ptr& error) const {
  const std::shared_ptr<Failure> failure = failure_from(error);
  failure->device = device_;
  failure->watcher = call.site.watcher;
  failure->step = counters.steps;
  enter(failure);
  return taint_of(failure);
}

void Executor::lose(const Call& call, const Taint& taint) {
  const VerdictPtr verdict = verdict_of(taint, /*is_lost=*/true);
  for (const ValuePtr& output : call.outputs) {
    output->verdict = verdict;
    output->stage = Value::Stage::Launched;
  }
}

void Executor::advance() {
  while (!waiting_.empty() && is_ready(*waiting_.front().program)) launch_front();
}

// The later jobs were planned on the success of this one, so after a failure all are planned again.
void Executor::launch_front() {
  const bool succeeded = try_launch(waiting_.front().plan, *waiting_.front().program);
  std::vector<Calls> runs;
  do {
    Calls& run = runs.emplace_back(std::move(waiting_.front().run));
    waiting_.pop_front();
    waiting_calls_ -= run.size();
    count_as_transient(run, -1);
    ++jobs_done_;
  } while (!succeeded && !waiting_.empty());
  if (succeeded) return;
  for (Calls& run : runs) launch_with_care(run);
}

// A program that cannot start is halved until the call at fault stands alone, so that only its dependants suffer.
void Executor::launch_with_care(std::span<Call> run) {
  for (Call& call : run) {
    if (deferred_.empty() || !reads_deferred(call)) continue;
    defer(call);
    call = {.function = call.function, .ignores_checks = true};
  }
  const Plan plan(run, /*donates=*/!is_rehearsing_without_data());
  try {
    if (!plan.calls.empty()) launch_or_wait_for_room(plan);
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) Catalog::live().forget(plan);  // It may compile the next time.
    if (plan.calls.size() == 1) {
      give_up(plan, error);
    } else {
      const auto half = static_cast<size_t>(plan.calls[plan.calls.size() / 2] - run.data());
      launch_with_care(run.first(half));
      launch_with_care(run.subspan(half));
    }
  }
  for (Call& call : run) {
    call.inputs.clear();
    call.outputs.clear();
  }
  reap();
}

void Executor::launch_or_wait_for_room(const Plan& plan) {
  const ProgramPtr program = Catalog::live().program_for(plan);
  if (try_launch(plan, *program)) return;
  for (const Inquiry& inquiry : running_) inquiry.launch()->outcome();
  running_.emplace_back(device_, plan, std::make_shared<const Launch>(device_, plan, *program));
}

void Executor::give_up(const Plan& plan, const std::exception& error) {
  const Call& call = *plan.calls[0];
  const bool can_retry = is_out_of_memory(error);
  const std::string place = call.site.place.line ? c10::str(" issued at ", call.site.place.line) : "";
  try {
    raise(device_, error,
          c10::str(call.site.op, "()", place,
                   can_retry ? " does not fit on the tpu device. It is tried again when its result is next used"
                             : " failed on the tpu device, and tensors that depend on it are invalid"),
          can_retry ? "" : save(plan));
  } catch (const c10::Error&) {
    const Taint taint = blame(call, std::current_exception());
    if (!can_retry) return lose(call, taint);
    taint->front().failure->is_seen = call.is_excused;
    defer(call);
    for (const ValuePtr& output : call.outputs) output->verdict = verdict_of(taint);
  }
}

void Executor::defer(Call call) {
  const auto lacks_room = [](const ValuePtr& x) { return x->stage == Value::Stage::Deferred && x->verdict; };
  const auto* cause = std::ranges::find_if(call.inputs, lacks_room);
  for (const ValuePtr& output : call.outputs) {
    output->stage = Value::Stage::Deferred;
    if (cause != call.inputs.end()) output->verdict = (*cause)->verdict;
  }
  deferred_.push_back(std::move(call));
}

Calls Executor::recall(const Calls& run, const Value* wanted) {
  if (deferred_.empty()) return {};
  drop_dead_calls(deferred_, /*keep_checks=*/false);
  const bool is_wanted = wanted && wanted->stage == Value::Stage::Deferred;
  if (!is_wanted && std::ranges::none_of(run, reads_deferred)) return {};
  // The next try takes the place of the last. If it fails too, that is news only if the last was.
  for (Call& call : deferred_) {
    const Taint shortage = reads_deferred(call) ? nullptr : call.outputs[0]->taint();
    if (shortage) call.is_excused = shortage->front().failure->is_seen.exchange(true);
  }
  for (const Call& call : deferred_) {
    for (const ValuePtr& output : call.outputs) {
      output->stage = Value::Stage::Pending;
      output->verdict = nullptr;
    }
    // This program does use what its steps leave behind, and should not compute it twice again.
    if (call.ignores_checks) defers_outputs_ = false;
  }
  return std::exchange(deferred_, {});
}

void Executor::catch_up(std::unique_lock<std::mutex>& lock) {
  const uint64_t goal = jobs_done_ + waiting_.size();
  for (advance(); jobs_done_ < goal; advance()) wait_for_compiler(lock);
}

void Executor::keep_pace(std::unique_lock<std::mutex>& lock) {
  while (waiting_.size() > kMostWaitingJobs || (waiting_.size() > 1 && waiting_calls_ > kMostWaitingCalls)) {
    wait_for_compiler(lock);
    advance();
  }
}

void Executor::wait_for_compiler(std::unique_lock<std::mutex>& lock) {
  const ProgramPtr program = waiting_.front().program;
  lock.unlock();
  wait_interruptibly([&](auto time) { return program->compilation.wait_for(time) == std::future_status::ready; });
  lock.lock();
}

void Executor::wait(std::unique_lock<std::mutex>& lock, const Value* value) {
  if (!value || !value->buffer) catch_up(lock);
  if (running_.empty()) return;
  const uint64_t last = !value ? latest()->number() : value->verdict ? value->verdict->launch : 0;
  std::vector<std::shared_ptr<const Launch>> launches;
  for (const Inquiry& inquiry : running_) {
    if (inquiry.launch()->number() <= last) launches.push_back(inquiry.launch());
  }
  lock.unlock();
  for (const auto& launch : launches) launch->wait();
  lock.lock();
  for (reap(); !running_.empty() && running_.front().launch()->number() <= last; reap()) {
    const std::function<void()> wait_a_while = running_.front().waiter();
    lock.unlock();
    wait_a_while();
    lock.lock();
  }
}

bool Executor::may_fail_a_check() const {
  return std::ranges::any_of(running_, &Inquiry::has_checks) ||
         std::ranges::any_of(waiting_, [](const Job& job) { return job.plan.check_count > 0; });
}

void Executor::reap() {
  while (!running_.empty() && running_.front().conclude()) running_.pop_front();
}

}  // namespace torchtpu::engine
