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
  if (site.watcher == std::thread::id()) {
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
  validity_->is_suspect = plan.check_count > 0 || exchange_;
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const Array& input = *plan.inputs[i];
    if (!input.validity || (input.validity->is_known && !input.taint())) continue;
    if (unproven_.empty()) unproven_.reserve(plan.inputs.size() - i);
    unproven_.push_back({i, input.validity, input.result});
    validity_->is_suspect |= input.validity->is_suspect || input.validity->is_known;
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    plan.outputs[i]->validity = validity_;
    plan.outputs[i]->result = static_cast<uint32_t>(i);
  }
  if (!validity_->is_suspect) return;
  flow_.operands = plan.operands;
  flow_.results = plan.interface.outputs;
  flow_.parts.reserve(plan.calls.size());
  for (const Call* call : plan.calls) {
    flow_.parts.push_back(Dataflow::part_for(*call));
    if (call->function->checks().empty()) continue;
    checked_.push_back({call->function, call->site, call->checks});
  }
}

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
  Result result = propagate();
  for (FailurePtr& failure : result.failures) enter(std::move(failure));
  if (std::ranges::any_of(result.results, [](const Taint& taint) { return taint != nullptr; })) {
    validity_->taints = std::move(result.results);
  }
  return validity_->is_known = true;
}

std::function<void()> Validation::waiter() const {
  if (has_ended_ && exchange_) return exchange_->waiter();
  return [launch = launch_] { wait_interruptibly(*launch); };
}

// The plugin fails a program that is given the result of a failed one, which is no new error.
Taint Validation::find_loss() const {
  Taint loss;
  for (const UnprovenInput& unproven : unproven_) {
    if (unproven.validity->is_lost) loss = mix(loss, unproven.validity->taint(unproven.result));
  }
  if (loss) return loss;
  try {
    launch_->await();
    return nullptr;
  } catch (const c10::Error&) {
    const FailurePtr failure = attribute(failure_from(std::current_exception()), launch_->first());
    enter(failure);
    return taint_of(failure);
  }
}

Validation::Result Validation::propagate() const {
  const auto is_tainted = [](const UnprovenInput& unproven) {
    return unproven.validity->taint(unproven.result) != nullptr;
  };
  if (!launch_->has_failed_check() && std::ranges::none_of(unproven_, is_tainted) &&
      !(exchange_ && exchange_->has_failure()))
    return {};

  Result result;
  const auto check = [&](size_t number, bool is_assertion) { return taint_of_check(number, is_assertion, result); };
  Taint relayed;
  const auto collective = [&](const Taint& input) {
    const auto failure = exchange_ ? exchange_->failure_for(result.to_collectives.size()) : nullptr;
    result.to_collectives.push_back(input);
    if (input || !failure) return input;
    if (!relayed) relayed = taint_of(result.failures.emplace_back(attribute(failure, launch_->first())));
    return relayed;
  };
  std::vector<Taint> inputs(input_count_);
  for (const UnprovenInput& unproven : unproven_) inputs[unproven.input] = unproven.validity->taint(unproven.result);
  result.results = spread(flow_, inputs, {check, collective});
  return result;
}

Taint Validation::taint_of_check(size_t number, bool is_assertion, Result& result) const {
  const std::optional<int64_t> offender = launch_->offender(number);
  if (!offender) return nullptr;
  auto call = checked_.begin();
  while (number >= call->function->checks().size()) number -= call++->function->checks().size();
  if (call->checks == Call::Checks::OnPlaceholders) return nullptr;
  const std::shared_ptr<Failure> failure = failure_of(call->function->checks()[number], *offender, call->site);
  failure->is_assertion = is_assertion;
  if (call->checks == Call::Checks::Due) return taint_of(result.failures.emplace_back(attribute(failure, call->site)));
  failure->is_seen = true;
  const FailurePtr original = find_unseen(failure->message);
  return taint_of(original ? original : failure);
}

FailurePtr Validation::attribute(std::shared_ptr<Failure> failure, const CallSite& site) const {
  failure->device = device_;
  failure->watcher = site.watcher;
  failure->step = step_;
  return failure;
}

}  // namespace torchtpu::engine
