#include "engine/schedule/segmenter.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "engine/schedule/loops.h"
#include "engine/schedule/timed_work.h"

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

// In the units of `Work`. Less than this hides behind the host's own time.
constexpr double kVisibleWork = 1 << 26;
constexpr double kNextToNothing = 1.0 / 32;

void append(std::vector<Segment>& segments, std::vector<Segment> more) {
  std::ranges::move(more, std::back_inserter(segments));
}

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
    // A program of one iteration has the fewest sizes to pad.
    const size_t group = loop->sizes_vary ? 1 : std::bit_floor(std::max<size_t>(kCallsInLoopProgram / loop->period, 1));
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

// Takes the turns of the loops that the Timing rule finds, and the calls before them.
std::vector<Segment> take_turns(Calls& pending, bool complete, bool is_timed) {
  std::vector<Segment> segments;
  for (std::vector<size_t> bounds; !(bounds = find_turns(pending, complete, is_timed)).empty();) {
    const auto take = [&](size_t first, size_t last) {
      const std::span calls = std::span(pending).subspan(first, last - first);
      return Calls(std::make_move_iterator(calls.begin()), std::make_move_iterator(calls.end()));
    };
    const char* line = pending[bounds[0]].site.source.line;
    Calls before = take(0, bounds[0]);
    append(segments, take_turns(before, /*complete=*/true, is_timed));
    append(segments, take_recurring(before));
    if (!before.empty()) {
      ArrayList pins = is_timed ? loose_ends(before) : ArrayList();
      segments.push_back({std::move(before), {"the start of a timed loop", line}, false, std::move(pins)});
    }
    for (size_t i = 1; i < bounds.size(); ++i) {
      Calls turn = take(bounds[i - 1], bounds[i]);
      // With its results held, an inner loop counts only if its turns are equal.
      const ArrayList held = loose_ends(turn);
      append(segments, take_turns(turn, /*complete=*/true, is_timed));
      ArrayList pins = loose_ends(turn);
      if (!turn.empty())
        segments.push_back({std::move(turn), {"a turn of a timed loop", line}, false, std::move(pins)});
    }
    pending.erase(pending.begin(), pending.begin() + static_cast<ptrdiff_t>(bounds.back()));
  }
  return segments;
}

void tally(const Work& work, Lap& lap) {
  lap.computed += work.computed;
  lap.dropped += work.dropped;
  if (2 * work.dropped > lap.dropped || !lap.dropped_at) lap.dropped_at = work.dropped_at;
}

void tally(std::span<const Segment> segments, Lap& lap) {
  for (size_t i = 0; lap.is_tallied && i < segments.size(); ++i) tally(work_of(segments[i].calls), lap);
}

// The segments of all rules that look at the calls.
std::vector<Segment> take_due(Calls& pending, Hints& hints, bool complete) {
  std::vector<Segment> segments;
  if (!hints.step_end.text && std::ranges::none_of(pending, &Call::makes_state)) {
    segments = take_turns(pending, complete, hints.lap.stage == Lap::Stage::Marked && (hints.is_at_mark || !complete));
    if (!segments.empty() && hints.lap.stage == Lap::Stage::Busy) hints.lap.stage = Lap::Stage::Open;
  }
  append(segments, take_recurring(pending));
  tally(segments, hints.lap);
  return segments;
}

// The Timing rule for a single turn, which leaves nothing. It cannot always wait for the mark: the next forward pass
// cuts off a backward pass, and a model may read something of its own before each turn.
void keep_if_timed(Segment& last, Hints& hints) {
  Lap& lap = hints.lap;
  const Lap::Stage stage = std::exchange(lap.stage, Lap::Stage::Busy);
  if (!hints.is_at_mark && !hints.has_backward && !lap.is_tallied) return;
  const Work work = work_of(last.calls);
  const bool drops_any = work.dropped > 0 || (stage == Lap::Stage::Marked && work.dropped_fills > 0);
  const bool drops_all = hints.is_at_mark && drops_any && work.computed == 0;
  const bool drops_nearly_all =
      lap.is_tallied && work.dropped >= kVisibleWork && work.dropped * kNextToNothing >= work.computed;
  if (work.drops_backward) lap.stage = stage == Lap::Stage::Busy ? Lap::Stage::Open : stage;
  const bool is_leftover = stage == Lap::Stage::Busy && !drops_nearly_all;
  if (!is_leftover && (work.drops_backward || ((drops_all || drops_nearly_all) && ends_once(last.calls))))
    last.pins.append(loose_ends(last.calls));
  tally(last.pins.empty() || work.dropped == 0 ? work : work_of(last.calls), lap);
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

bool Lap::has_misled() const { return is_tallied && dropped >= kVisibleWork && dropped > 3 * computed; }

std::vector<Segment> cut_before_op(Calls& pending, Hints& hints, Phase next) {
  std::vector<Segment> segments;
  if (hints.step_end.text || (hints.has_backward && next == Phase::Forward)) {
    segments = cut_all(pending, hints, {"a forward pass after a backward pass"});
  } else if (pending.size() >= std::clamp(2 * hints.searched, kCallsAtFirstSearch, kMostCalls)) {
    segments = take_due(pending, hints, /*complete=*/false);
    hints.searched = pending.size();
    if (!segments.empty()) hints.uploaded_bytes = 0;
  }
  if (pending.size() >= kMostCalls || hints.uploaded_bytes > kMostUploadedBytes) {
    const Lap::Stage stage = hints.lap.stage;
    append(segments, cut_all(pending, hints, {"the cap on pending work"}));
    hints.lap.stage = stage;
  }
  hints.has_backward |= next == Phase::Backward;
  return segments;
}

std::vector<Segment> cut_all(Calls& pending, Hints& hints, Reason reason) {
  if (hints.step_end.text) hints.lap = {Lap::Stage::Busy};
  std::vector<Segment> segments = take_due(pending, hints, /*complete=*/true);
  if (!pending.empty()) {
    // A read after the end of a step only brings its cut forward.
    Segment& last = segments.emplace_back(std::exchange(pending, {}), hints.step_end.text ? hints.step_end : reason);
    pending.reserve(last.calls.size());
    last.is_training_step = hints.has_backward && hints.step_end.text;
    if (hints.has_backward) last.pins = last_forward_scalars(last.calls);
    if (!hints.step_end.text) keep_if_timed(last, hints);
  }
  hints = {.lap = hints.lap};
  return segments;
}

Segment cut_after_collectives(Calls& pending) {
  const auto end = std::find_if(pending.rbegin(), pending.rend(), is_collective).base();
  Calls calls(std::make_move_iterator(pending.begin()), std::make_move_iterator(end));
  pending.erase(pending.begin(), end);
  return {std::move(calls), {"another rank that waits for a collective"}};
}

}  // namespace torchtpu::engine
