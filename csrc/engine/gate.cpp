#include "engine/gate.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "engine/carrier.h"
#include "engine/interrupts.h"
#include "engine/rehearsal.h"
#include "engine/steward.h"
#include "engine/terms.h"
#include "engine/transfer.h"

namespace torchtpu::engine {
namespace {

using namespace std::chrono_literals;
using peers::Offer;
using peers::Outcome;

// How far the host runs ahead of the other ranks.
constexpr size_t kMostSteps = 4;
constexpr size_t kMostBatches = 1 << 16;

struct Log {
  std::atomic<bool> is_on{false};
  std::mutex mutex;
  std::vector<std::pair<std::string, std::string>> entries;
};

Log& log() {
  static auto& instance = *new Log;
  return instance;
}

void set_stage(const Calls& run, Value::Stage stage) {
  for (const Call& call : run) {
    for (const ValuePtr& output : call.outputs) output->stage = stage;
  }
}

bool reads_any(const Call& call, const ska::flat_hash_set<const Value*>& values) {
  return std::ranges::any_of(call.inputs, [&](const ValuePtr& input) { return values.count(input.get()) > 0; });
}

void rehearse(Executor& executor, Calls run) {
  std::vector<const Call*> calls;
  for (const Call& call : run) calls.push_back(&call);
  if (run.size() > 1 && circle_of(calls)) return executor.submit(std::move(run));
  for (Calls& piece : split_at_collectives(std::move(run))) {
    // As in a live run, a collective on its own donates nothing and gives its result.
    const Call pinned = links(piece[0]) ? piece[0] : Call{};
    executor.submit(std::move(piece));
  }
}

}  // namespace

void Gate::submit(Calls run, Kind kind) {
  const bool is_linked = std::ranges::any_of(run, links);
  if (!is_linked && is_empty()) return executor_.submit(std::move(run));
  if (rehearsing) return rehearse(executor_, std::move(run));
  if (is_empty()) moved_at_ = Clock::now();
  Batch& batch = line_.emplace_back(hold(std::move(run), ++submitted_));
  batch.is_step = kind == Kind::Step;
  const auto is_pairwise = [](const Call& call) { return links(call) && call.collective->is_pairwise; };
  if (batch.is_alone() || kind == Kind::Unfused || std::ranges::any_of(batch.run, is_pairwise)) {
    dissolve(std::prev(line_.end()));
  }
  advance();
}

Gate::Batch Gate::hold(Calls run, uint64_t number) {
  Batch batch{std::move(run), number};
  batch.pins = held_results(batch.run);
  set_stage(batch.run, Value::Stage::Pending);
  for (const Call& call : batch.run) {
    if (!batch.first) batch.first = call.collective;
    for (const ValuePtr& input : call.inputs) {
      if (input->stage == Value::Stage::Held) batch.needs.push_back(input.get());
    }
  }
  set_stage(batch.run, Value::Stage::Held);
  return batch;
}

void Gate::dissolve(std::list<Batch>::iterator batch, bool has_timed_out) {
  for (Calls& run : split_at_collectives(std::move(batch->run))) {
    Batch piece = hold(std::move(run), batch->number);
    if (!piece.first) {
      piece.is_step = std::exchange(batch->is_step, false);
      line_.insert(batch, std::move(piece));
      continue;
    }
    const peers::Seat& seat = piece.first->seat;
    const auto is_it = [&](const peers::Seat& s) { return s.group == seat.group && s.sequence == seat.sequence; };
    const bool was_offered = batch->ticket && std::ranges::any_of(batch->ticket->offer.seats, is_it);
    if (!was_offered && !piece.first->is_pairwise) piece.first->team->liaison->decline(seat);
    if (has_timed_out) piece.offered_at = batch->offered_at;
    alone_.push_back(std::move(piece));
  }
  line_.erase(batch);
}

void Gate::advance() {
  if (is_empty()) return;
  for (bool has_moved = true; has_moved;) {
    has_moved = std::erase_if(alone_, [&](Batch& batch) { return take_turn(batch) == Turn::Gone; }) > 0;
    for (Turn turn; !line_.empty() && (turn = take_turn(line_.front())) != Turn::Waits; has_moved = true) {
      turn == Turn::Gone ? line_.pop_front() : dissolve(line_.begin(), is_overdue(line_.front()));
    }
    if (!has_moved) continue;
    moved_at_ = Clock::now();
    moved_.notify_all();
  }
}

bool Gate::is_overdue(const Batch& batch) {
  return batch.offered_at && Clock::now() - *batch.offered_at > batch.first->team->timeout.load();
}

Gate::Turn Gate::take_turn(Batch& batch) {
  while (!batch.needs.empty() && batch.needs.back()->stage != Value::Stage::Held) batch.needs.pop_back();
  if (!batch.needs.empty()) return Turn::Waits;
  if (!batch.first) {
    pass(std::move(batch.run));
    return Turn::Gone;
  }
  if (!batch.ticket && !offer(batch)) return batch.is_alone() ? Turn::Gone : Turn::Refused;

  peers::Liaison& liaison = *batch.first->team->liaison;
  const bool has_timed_out = is_overdue(batch) && liaison.withdraw(batch.ticket, /*by_force=*/true);
  const peers::Verdict verdict = liaison.verdict(*batch.ticket);
  if (verdict.outcome == Outcome::Open) return Turn::Waits;
  if (verdict.outcome == Outcome::Agreed) return launch(batch) ? Turn::Gone : Turn::Waits;
  if (batch.draft && verdict.outcome == Outcome::Differs) {
    Catalog::live().buckets().raise_floor(batch.draft->structure, static_cast<int64_t>(batch.ticket->offer.wish));
  }
  if (!batch.is_alone()) return Turn::Refused;
  lose(batch, executor_.blame(batch.run[0], failure_of(*batch.first, verdict, has_timed_out)));
  return Turn::Gone;
}

void Gate::pass(Calls run) {
  if (Calls recalled = executor_.recall(run, nullptr); !recalled.empty()) executor_.submit(std::move(recalled));
  set_stage(run, Value::Stage::Pending);
  executor_.submit(std::move(run));
}

bool Gate::offer(Batch& batch) {
  if (Calls recalled = executor_.recall(batch.run, nullptr); !recalled.empty()) executor_.submit(std::move(recalled));
  if (!batch.offered_at) batch.offered_at = Clock::now();
  if (batch.is_alone()) batch.pins = batch.run[0].outputs;
  Plan& plan = batch.plan.emplace(batch.run, /*donates=*/!batch.is_alone());
  peers::Liaison& liaison = *batch.first->team->liaison;
  if (batch.is_alone() && plan.calls.empty()) {
    liaison.offer({Offer::Kind::Talk, {batch.first->seat}, ir::Hash().add(liaison.rank())});
    lose(batch, batch.run[0].inputs[0]->taint());
    return false;
  }
  const auto is_linked = [](const Call* call) { return links(*call); };
  if (std::ranges::count_if(plan.calls, is_linked) != std::ranges::count_if(batch.run, links)) return false;
  plan.join(circle_of(plan.calls));
  if (!plan.circle) return false;

  Offer offer{
      batch.is_alone() ? Offer::Kind::Alone : Offer::Kind::Fused, {}, ir::Hash(plan.family).add(plan.circle->hash)};
  batch.baked = Catalog::live().baking_for(plan);
  try {
    if (!batch.is_alone()) batch.draft = Catalog::live().draft_for(plan, batch.baked);
  } catch (const std::exception&) {
    return false;  // In pieces, the error finds its op.
  }
  if (batch.draft && batch.draft->padding) {
    offer.subject = batch.draft->key;
    offer.wish = batch.draft->padding->bucket;
  } else {
    offer.terms = terms_of(plan, batch.baked);
  }
  for (const Call* call : plan.calls) {
    if (!call->collective) continue;
    const peers::Seat& seat = call->collective->seat;
    auto first = std::ranges::find(offer.seats, seat.group, &peers::Seat::group);
    if (first == offer.seats.end()) first = offer.seats.insert(first, seat);
    offer.subject.add(first - offer.seats.begin()).add(seat.sequence - first->sequence).add(call->collective->subject);
  }
  batch.ticket = liaison.offer(std::move(offer));
  return true;
}

// The other ranks launch this very program, so it is never split or tried again.
bool Gate::launch(Batch& batch) {
  const std::shared_ptr<peers::Liaison> liaison = batch.first->team->liaison;
  const auto release = [liaison, ticket = batch.ticket] { liaison->release(*ticket); };
  if (!batch.plan) throw std::logic_error("a batch reached its launch without a plan");
  Plan& plan = *batch.plan;
  const auto hearing = [&] {
    return Hearing(batch.first->team, batch.ticket->offer.seats, std::ranges::count_if(batch.run, links));
  };
  bool has_started = false;
  try {
    if (!batch.program) {
      const Catalog::Draft* padded = batch.draft && batch.draft->padding ? batch.draft.get() : nullptr;
      if (!padded) batch.baked = accept_terms(plan, batch.ticket->offer.terms);
      batch.program = Catalog::live().program_for(plan, batch.baked, padded);
    }
    if (!executor_.is_ready_for(*batch.program) || !liaison->verdict(*batch.ticket).is_due) return false;
    if (!plan.circle->is_wired) carry_next(plan.calls);
    set_stage(batch.run, Value::Stage::Pending);
    const Inquiry& inquiry = executor_.launch_exactly(plan, *batch.program, hearing());
    has_started = true;
    const std::shared_ptr<const Launch> started = inquiry.launch();
    for (const Call* call : plan.calls) {
      if (call->collective) *call->collective->progress = {started, inquiry.verdict()};
    }
    // The other ranks wait to hear how it went, whatever this rank's host does next.
    started->on_done(wake_steward);
    started->on_report(wake_steward);
    // A chip runs programs in the order of their launch, and the CPU plugin need not.
    plan.circle->is_wired ? release() : started->on_done(release);
  } catch (const std::exception& error) {
    release();
    Catalog::live().forget(plan);
    try {
      raise(batch.run[0].outputs.empty() ? plan.inputs[0]->device : batch.run[0].outputs[0]->device, error,
            c10::str("the program with ", describe(*batch.first), ", could not start, and its results are invalid"));
    } catch (const c10::Error&) {
      const Taint loss = executor_.blame(batch.run[0], std::current_exception());
      if (!has_started) hearing().withdraw(loss);
      lose(batch, loss);
    }
    return true;
  }
  if (log().is_on) {
    const std::scoped_lock lock(log().mutex);
    log().entries.emplace_back(spell(plan.circle->hash), spell(batch.program->compilation.get().name));
  }
  return true;
}

void Gate::lose(Batch& batch, const Taint& taint) {
  for (const Call& call : batch.run) {
    if (call.collective) call.collective->progress->failure = taint;
    Executor::lose(call, taint);
  }
}

bool Gate::is_full() const {
  return line_.size() + alone_.size() > kMostBatches ||
         (line_.size() > kMostSteps && line_.back().is_step &&
          std::cmp_greater(std::ranges::count_if(line_, &Batch::is_step), kMostSteps));
}

bool Gate::holds(const Team& team) const {
  const auto is_its = [&](const Call& call) { return links(call) && call.collective->team.get() == &team; };
  const auto has_one = [&](const Batch& batch) { return batch.first && std::ranges::any_of(batch.run, is_its); };
  return std::ranges::any_of(line_, has_one) || std::ranges::any_of(alone_, has_one);
}

bool Gate::has_passed(uint64_t mark) const {
  const auto is_later = [&](const Batch& batch) { return batch.number > mark; };
  return (line_.empty() || is_later(line_.front())) && std::ranges::all_of(alone_, is_later);
}

bool Gate::wait(std::unique_lock<std::mutex>& lock, c10::function_ref<bool()> is_over, const Value* wanted,
                Clock::time_point deadline) {
  if (is_over()) return true;
  const auto entry = wanted_.insert(wanted_.end(), wanted);
  const auto leave = c10::make_scope_exit([&] { wanted_.erase(entry); });
  while (!moved_.wait_until(lock, std::min(deadline, Clock::now() + kBetweenInterruptChecks), is_over)) {
    if (Clock::now() >= deadline) return false;
    lock.unlock();
    const auto relock = c10::make_scope_exit([&] { lock.lock(); });
    check_interrupt.load()();
  }
  return true;
}

Gate::Clock::duration Gate::patience(size_t calls) { return std::min<Clock::duration>(300ms + calls * 1ms, 5s); }

// Those that wait for another rank.
Gate::Values Gate::blocked_values() const {
  Values blocked;
  for (const auto* batches : {&alone_, &line_}) {
    for (const Batch& batch : *batches) {
      for (const Call& call : batch.run) {
        if (!links(call) && !reads_any(call, blocked)) continue;
        for (const ValuePtr& output : call.outputs) blocked.insert(output.get());
      }
    }
  }
  return blocked;
}

bool Gate::hinders_someone(const Values& blocked, Clock::time_point since) const {
  const auto could_go = [&](const Value* x) { return x && x->stage == Value::Stage::Held && !blocked.count(x); };
  if (std::ranges::any_of(wanted_, could_go)) return true;
  const bool host_waits = !wanted_.empty() || polled_at_ > since;
  const peers::TicketPtr& offered = line_.front().ticket;
  // A group's later collectives could not end before its first.
  const peers::Group* in_hand =
      offered && offered->offer.seats.size() == 1 ? offered->offer.seats[0].group.get() : nullptr;
  for (const auto* batches : {&alone_, &line_}) {
    for (const Batch& batch : *batches) {
      if (!batch.first || (batch.is_alone() && batch.ticket)) continue;
      for (const Call& call : batch.run) {
        if (!links(call) || reads_any(call, blocked)) continue;
        const peers::Seat& seat = call.collective->seat;
        if (host_waits && seat.group.get() != in_hand) return true;
        if (call.collective->team->liaison->awaited_since(seat).value_or(since) < since) return true;
      }
    }
  }
  return false;
}

void Gate::relieve() {
  if (line_.empty() || Clock::now() - moved_at_ < patience(0)) return;
  size_t calls = 0;
  for (const Batch& batch : line_) calls += batch.run.size();
  const Clock::time_point since = Clock::now() - patience(calls);
  if (moved_at_ > since) return;
  const Values blocked = blocked_values();
  if (!hinders_someone(blocked, since)) return;
  const Batch& front = line_.front();
  if (front.ticket && !front.first->team->liaison->withdraw(front.ticket)) return;

  for (auto next = line_.begin(); next != line_.end();) {
    if (const auto batch = next++; batch->first) dissolve(batch);
  }
  for (Batch& batch : line_) {
    const auto is_free = [&](const Call& call) { return !reads_any(call, blocked); };
    const auto rest = std::ranges::stable_partition(batch.run, is_free).begin();
    if (rest == batch.run.begin()) continue;
    Calls held(std::make_move_iterator(rest), std::make_move_iterator(batch.run.end()));
    batch.run.erase(rest, batch.run.end());
    pass(std::move(batch.run));
    batch = hold(std::move(held), batch.number);
  }
  moved_at_ = Clock::now();
  moved_.notify_all();
  advance();
}

void log_linked_launches(bool on) { log().is_on = on; }

std::vector<std::pair<std::string, std::string>> take_linked_launches() {
  const std::scoped_lock lock(log().mutex);
  return std::exchange(log().entries, {});
}

}  // namespace torchtpu::engine
