#include "engine/schedule/segmenter.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "engine/schedule/loops.h"

namespace torchtpu::engine {
namespace {

// A training step of a 70B model has about a third as many calls.
constexpr size_t kMostCalls = 1 << 16;
// The same on every device, so that a rehearsal cuts where the real run will.
constexpr int64_t kMostUploadedBytes = int64_t{1} << 30;

// A loop's iterations are launched in groups of about this many calls: enough to hide a launch, and quick to compile.
constexpr size_t kCallsInLoopProgram = 256;
// A search takes linear time, so the queue must double before the next.
constexpr size_t kCallsAtFirstSearch = 1024;

// A step may draw a few batches. This many draws of this many bytes are a model's weights.
constexpr size_t kFewestWeightDraws = 8;
constexpr int64_t kFewestWeightBytes = 64 << 20;

// The loss, and what it was scaled or summed from.
constexpr size_t kLossesKept = 3;

// Gives each call that makes state a segment, with the calls before it. As one program a large model's weights would
// take minutes to compile, and hold all their random bits at once. Cut up, equal layers share their programs.
std::vector<std::pair<size_t, Reason>> cuts_for_state(Calls& pending) {
  std::vector<std::pair<size_t, Reason>> cuts;
  if (std::ranges::any_of(pending, &Call::makes_state)) std::ranges::stable_partition(pending, &Call::makes_state);
  size_t for_optimizer = 0;
  int64_t drawn_bytes = 0;
  for (size_t i = 0; i < pending.size() && (pending[i].makes_state || pending[i].phase == Phase::Other); ++i) {
    const Call& call = pending[i];
    if (call.makes_state) {
      cuts.push_back({++for_optimizer, {"the initialisation of an optimizer", call.site.source.line}});
    } else if (call.inputs.empty() && std::ranges::any_of(call.function->scalar_args(), &ir::ScalarArg::is_random)) {
      cuts.push_back({i + 1, {"the initialisation of a large model", call.site.source.line}});
      for (const ArrayPtr& output : call.outputs) drawn_bytes += output->type.bytes();
    }
  }
  if (cuts.size() < for_optimizer + kFewestWeightDraws || drawn_bytes < kFewestWeightBytes) cuts.resize(for_optimizer);
  return cuts;
}

// Takes the segments of the State and the Loop rule. A loop's last iterations stay, since the arrays that they drop are
// still alive in the user's variables.
std::vector<Segment> take_recurring(Calls& pending) {
  std::vector<std::pair<size_t, Reason>> cuts = cuts_for_state(pending);
  const std::span rest = std::span(pending).subspan(cuts.empty() ? 0 : cuts.back().first);
  if (const std::optional<Loop> loop = rest.size() >= 2 * kCallsInLoopProgram ? find_loop(rest) : std::nullopt) {
    const size_t group = std::bit_floor(std::max<size_t>(kCallsInLoopProgram / loop->period, 1));
    for (size_t iteration = loop->start > 0 ? 0 : group; iteration < loop->iterations; iteration += group) {
      cuts.push_back({pending.size() - rest.size() + loop->start + iteration * loop->period,
                      {"a loop that repeats", rest[loop->start].site.source.line}});
    }
  }
  std::vector<Segment> segments;
  auto begin = pending.begin();
  for (const auto& [count, reason] : cuts) {
    const auto end = pending.begin() + static_cast<ptrdiff_t>(count);
    segments.push_back({{std::make_move_iterator(std::exchange(begin, end)), std::make_move_iterator(end)}, reason});
  }
  pending.erase(pending.begin(), begin);
  return segments;
}

ArrayList last_forward_scalars(const Calls& calls) {
  ArrayList scalars;
  for (const Call& call : std::views::reverse(calls)) {
    if (call.phase != Phase::Forward) continue;
    for (const ArrayPtr& output : std::views::reverse(call.outputs)) {
      if (output->type.rank() == 0 && ir::is_float(output->type.dtype)) scalars.push_back(output);
      if (scalars.size() == kLossesKept) return scalars;
    }
  }
  return scalars;
}

}  // namespace

std::vector<Segment> cut_before_op(Calls& pending, Hints& hints, Phase next) {
  std::vector<Segment> segments;
  if (hints.step_end.text || (hints.has_backward && next == Phase::Forward)) {
    segments = cut_all(pending, hints, {"a forward pass after a backward pass"});
  } else if (pending.size() >= std::clamp(2 * hints.searched, kCallsAtFirstSearch, kMostCalls)) {
    segments = take_recurring(pending);
    hints.searched = pending.size();
    if (!segments.empty()) hints.uploaded_bytes = 0;
  }
  if (pending.size() >= kMostCalls || hints.uploaded_bytes > kMostUploadedBytes) {
    std::ranges::move(cut_all(pending, hints, {"the cap on pending work"}), std::back_inserter(segments));
  }
  hints.has_backward |= next == Phase::Backward;
  return segments;
}

std::vector<Segment> cut_all(Calls& pending, Hints& hints, Reason reason) {
  const Hints given = std::exchange(hints, {});
  std::vector<Segment> segments = take_recurring(pending);
  if (pending.empty()) return segments;
  // A read after the end of a step only brings its cut forward.
  Segment& last = segments.emplace_back(std::exchange(pending, {}), given.step_end.text ? given.step_end : reason);
  pending.reserve(last.calls.size());
  last.is_training_step = given.has_backward && given.step_end.text;
  if (given.has_backward) last.losses = last_forward_scalars(last.calls);
  return segments;
}

Segment cut_after_collectives(Calls& pending) {
  const auto end = std::find_if(pending.rbegin(), pending.rend(), is_collective).base();
  Calls calls(std::make_move_iterator(pending.begin()), std::make_move_iterator(end));
  pending.erase(pending.begin(), end);
  return {std::move(calls), {"another rank that waits for a collective"}};
}

}  // namespace torchtpu::engine
