#include "engine/inquiry.h"

#include <c10/util/StringUtil.h>

#include <algorithm>

#include "engine/rehearsal.h"
#include "engine/runtime.h"

namespace torchtpu::engine {
namespace {

std::shared_ptr<Failure> failure_of(const ir::Check& check, int64_t offender, const Site& site) {
  std::string message = check.message;
  c10::ReplaceAll(message, "{}", std::to_string(offender));
  for (size_t i = 0; i < check.bounds.size(); ++i) {
    c10::ReplaceAll(message, c10::str('{', i, '}'), std::to_string(check.bounds[i]));
  }
  message = c10::str(site.op, "(): ", message, "\n  issued at ", site.place.line ? site.place.line : "an unknown line");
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

Inquiry::Inquiry(c10::DeviceIndex device, const Plan& plan, std::shared_ptr<const Launch> launch,
                 std::optional<Hearing> hearing)
    : device_(device),
      step_(counters.steps),
      launch_(std::move(launch)),
      verdict_(std::make_shared<Verdict>(Verdict{.launch = launch_->number()})),
      hearing_(std::move(hearing)),
      input_count_(plan.inputs.size()) {
  verdict_->is_suspect = plan.check_count > 0 || hearing_;
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const Value& input = *plan.inputs[i];
    if (!input.verdict || (input.verdict->is_known && !input.taint())) continue;
    if (doubts_.empty()) doubts_.reserve(plan.inputs.size() - i);
    doubts_.push_back({i, input.verdict, input.result});
    verdict_->is_suspect |= input.verdict->is_suspect || input.verdict->is_known;
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    plan.outputs[i]->verdict = verdict_;
    plan.outputs[i]->result = static_cast<uint32_t>(i);
  }
  if (!verdict_->is_suspect) return;
  flow_.operands = plan.operands;
  flow_.results = plan.form.outputs;
  flow_.parts.reserve(plan.calls.size());
  const bool has_placeholders = is_rehearsing_without_data();
  for (const Call* call : plan.calls) {
    flow_.parts.push_back(Flow::part_for(*call));
    if (call->function->checks().empty()) continue;
    checked_.push_back({call->function, call->site, call->ignores_checks, call->ignores_checks && has_placeholders});
  }
}

bool Inquiry::conclude() {
  if (!has_ended_) {
    if (!launch_->is_done()) return false;
    has_ended_ = true;
    if (Taint loss = find_loss()) {
      if (hearing_) hearing_->withdraw(loss);
      verdict_->taints = {std::move(loss)};
      return verdict_->is_lost = verdict_->is_known = true;
    }
    if (hearing_) hearing_->testify(examine().offered);
  }
  for (Hearing::State state; hearing_ && (state = hearing_->state()) != Hearing::State::Over;) {
    if (state == Hearing::State::Open) return false;
    hearing_->testify(examine().offered);
  }
  Finding finding = examine();
  for (FailurePtr& failure : finding.failures) enter(std::move(failure));
  if (std::ranges::any_of(finding.results, [](const Taint& taint) { return taint != nullptr; })) {
    verdict_->taints = std::move(finding.results);
  }
  return verdict_->is_known = true;
}

std::function<void()> Inquiry::waiter() const {
  if (has_ended_ && hearing_) return hearing_->waiter();
  return [launch = launch_] { launch->wait(); };
}

// The plugin fails a program that is given the result of a failed one, which is no new error.
Taint Inquiry::find_loss() const {
  const std::exception_ptr error = launch_->outcome();
  Taint loss;
  for (const Doubt& doubt : doubts_) {
    if (doubt.verdict->is_lost) loss = mix(loss, doubt.verdict->taint(doubt.result));
  }
  if (loss || !error) return loss;
  const FailurePtr failure = claim(failure_from(error), launch_->first());
  enter(failure);
  return taint_of(failure);
}

Inquiry::Finding Inquiry::examine() const {
  const auto is_tainted = [](const Doubt& doubt) { return doubt.verdict->taint(doubt.result) != nullptr; };
  if (!launch_->has_failed_check() && std::ranges::none_of(doubts_, is_tainted) && !(hearing_ && hearing_->has_heard()))
    return {};

  Finding finding;
  const auto check = [&](size_t number, bool is_assertion) { return judge_check(number, is_assertion, finding); };
  Taint relayed;
  const auto collective = [&](const Taint& input) {
    const auto failure = hearing_ ? hearing_->failure_for(finding.offered.size()) : nullptr;
    finding.offered.push_back(input);
    if (input || !failure) return input;
    if (!relayed) relayed = taint_of(finding.failures.emplace_back(claim(failure, launch_->first())));
    return relayed;
  };
  std::vector<Taint> inputs(input_count_);
  for (const Doubt& doubt : doubts_) inputs[doubt.input] = doubt.verdict->taint(doubt.result);
  finding.results = spread(flow_, inputs, {check, collective});
  return finding;
}

Taint Inquiry::judge_check(size_t number, bool is_assertion, Finding& finding) const {
  const std::optional<int64_t> offender = launch_->offender(number);
  if (!offender) return nullptr;
  auto call = checked_.begin();
  while (number >= call->function->checks().size()) number -= call++->function->checks().size();
  if (call->is_made_up) return nullptr;
  const std::shared_ptr<Failure> failure = failure_of(call->function->checks()[number], *offender, call->site);
  failure->is_assertion = is_assertion;
  if (!call->is_repeated) return taint_of(finding.failures.emplace_back(claim(failure, call->site)));
  failure->is_seen = true;
  const FailurePtr original = find_unseen(failure->message);
  return taint_of(original ? original : failure);
}

FailurePtr Inquiry::claim(std::shared_ptr<Failure> failure, const Site& site) const {
  failure->device = device_;
  failure->watcher = site.watcher;
  failure->step = step_;
  return failure;
}

}  // namespace torchtpu::engine
