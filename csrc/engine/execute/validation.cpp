#include "engine/execute/validation.h"

#include <c10/util/StringUtil.h>

#include <algorithm>

#include "engine/base/settings.h"

namespace torchtpu::engine {
namespace {

std::shared_ptr<Failure> failure_of(const ir::Check& check, int64_t offender, const CallSite& site) {
  std::string message = check.message;
  c10::ReplaceAll(message, "{}", std::to_string(offender));
  for (size_t i = 0; i < check.bounds.size(); ++i) {
    c10::ReplaceAll(message, c10::str('{', i, '}'), std::to_string(check.bounds[i]));
  }
  message =
      c10::str(site.op, "(): ", message, "\n  issued at ", site.source.line ? site.source.line : "an unknown line");
  if (site.waiting_thread == std::thread::id()) {
    message += "; set TORCH_TPU_LAUNCH_BLOCKING=1 to stop at the op itself";
    message += "\n  Tensors that depend on this op are invalid until they are overwritten. All others are intact.";
  }
  auto failure = std::make_shared<Failure>();
  failure->message = std::move(message);
  if (check.fault == ir::Fault::Index) failure->kind = Failure::Kind::Index;
  if (check.fault == ir::Fault::LinAlg) failure->kind = Failure::Kind::LinAlg;
  return failure;
}

}  // namespace

Validation::Validation(c10::DeviceIndex device, const Plan& plan, std::shared_ptr<const Launch> launch,
                       std::optional<FailureExchange> exchange)
    : device_(device),
      step_(counters.steps),
      launch_(std::move(launch)),
      validity_(std::make_shared<Validity>(Validity{.launch = launch_->number()})),
      exchange_(std::move(exchange)),
      input_count_(plan.inputs.size()) {
  validity_->may_be_tainted = plan.check_count > 0 || exchange_;
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const Array& input = *plan.inputs[i];
    if (!input.validity || (input.validity->is_known && !input.taint())) continue;
    if (unverified_.empty()) unverified_.reserve(plan.inputs.size() - i);
    unverified_.push_back({i, input.validity, input.result});
    validity_->may_be_tainted |= input.validity->may_be_tainted || input.validity->is_known;
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    plan.outputs[i]->validity = validity_;
    plan.outputs[i]->result = static_cast<uint32_t>(i);
  }
  if (!validity_->may_be_tainted) return;
  dataflow_.operands = plan.operands;
  dataflow_.results = plan.interface.outputs;
  dataflow_.parts.reserve(plan.calls.size());
  for (const Call* call : plan.calls) {
    dataflow_.parts.push_back(Dataflow::part_for(*call));
    if (call->function->checks().empty()) continue;
    checked_.push_back({call->function, call->site, call->checks});
  }
}

// With other ranks this takes rounds: each rank says which collectives it gave invalid inputs, and spreads what it
// hears through its own dataflow, which may invalidate its input to a later collective.
bool Validation::conclude() {
  if (!has_ended_) {
    if (!launch_->is_ready()) return false;
    has_ended_ = true;
    if (Taint loss = find_loss()) {
      if (exchange_) exchange_->withdraw(loss);
      validity_->taints = {std::move(loss)};
      return validity_->is_lost = validity_->is_known = true;
    }
    if (exchange_) exchange_->begin_round(propagate().to_collectives);
  }
  for (FailureExchange::State state; exchange_ && (state = exchange_->state()) != FailureExchange::State::Over;) {
    if (state == FailureExchange::State::Open) return false;
    exchange_->begin_round(propagate().to_collectives);
  }
  Propagation result = propagate();
  for (FailurePtr& failure : result.failures) add_unseen(std::move(failure));
  if (std::ranges::any_of(result.results, [](const Taint& taint) { return taint != nullptr; })) {
    validity_->taints = std::move(result.results);
  }
  return validity_->is_known = true;
}

std::function<void()> Validation::waiter() const {
  if (has_ended_ && exchange_) return exchange_->waiter();
  return [launch = launch_] { wait_interruptibly(*launch); };
}

// The taint of all results if the launch has failed as a whole, and else null. The plugin also fails a program that
// reads the result of a failed one. That is no new error, so it takes the earlier one's taint.
Taint Validation::find_loss() const {
  Taint loss;
  for (const UnverifiedInput& unverified : unverified_) {
    if (unverified.validity->is_lost) loss = mix(loss, unverified.validity->taint(unverified.result));
  }
  if (loss) return loss;
  try {
    launch_->await();
    return nullptr;
  } catch (const c10::Error&) {
    const FailurePtr failure = attributed_to(failure_from(std::current_exception()), launch_->first());
    add_unseen(failure);
    return taint_of(failure);
  }
}

// Spreads all that is known to have failed through the dataflow. It has no effects, so each round can repeat it.
Validation::Propagation Validation::propagate() const {
  const auto is_tainted = [](const UnverifiedInput& unverified) {
    return unverified.validity->taint(unverified.result) != nullptr;
  };
  if (!launch_->has_failed_check() && std::ranges::none_of(unverified_, is_tainted) &&
      !(exchange_ && exchange_->has_failure()))
    return {};

  Propagation result;
  const auto check = [&](size_t number, bool is_assertion) { return taint_of_check(number, is_assertion, result); };
  // A collective's result takes this rank's own taint if there is one. Otherwise it takes another rank's failure, which
  // is listed once for the whole launch.
  Taint relayed;
  const auto collective = [&](const Taint& input) {
    const auto failure = exchange_ ? exchange_->failure_for(result.to_collectives.size()) : nullptr;
    result.to_collectives.push_back(input);
    if (input || !failure) return input;
    if (!relayed) relayed = taint_of(result.failures.emplace_back(attributed_to(failure, launch_->first())));
    return relayed;
  };
  std::vector<Taint> inputs(input_count_);
  for (const UnverifiedInput& unverified : unverified_)
    inputs[unverified.input] = unverified.validity->taint(unverified.result);
  result.results = propagate_taints(dataflow_, inputs, {check, collective});
  return result;
}

// `number` counts the checks of all calls in order. Gives null if the check has held.
Taint Validation::taint_of_check(size_t number, bool is_assertion, Propagation& result) const {
  const std::optional<int64_t> offender = launch_->offender(number);
  if (!offender) return nullptr;
  auto call = checked_.begin();
  while (number >= call->function->checks().size()) number -= call++->function->checks().size();
  if (call->checks == Call::Checks::OnPlaceholders) return nullptr;
  const std::shared_ptr<Failure> failure = failure_of(call->function->checks()[number], *offender, call->site);
  failure->is_assertion = is_assertion;
  if (call->checks == Call::Checks::Due)
    return taint_of(result.failures.emplace_back(attributed_to(failure, call->site)));
  // Another launch has made this check and listed its failure. Share that one, so that the user sees it only once.
  failure->is_seen = true;
  const FailurePtr original = find_unseen(failure->message);
  return taint_of(original ? original : failure);
}

FailurePtr Validation::attributed_to(std::shared_ptr<Failure> failure, const CallSite& site) const {
  failure->device = device_;
  failure->waiting_thread = site.waiting_thread;
  failure->step = step_;
  return failure;
}

}  // namespace torchtpu::engine
