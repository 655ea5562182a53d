#include "engine/collective.h"

#include <algorithm>
#include <set>

#include "engine/lru.h"
#include "engine/runtime.h"

namespace torchtpu::engine {
namespace {

constexpr size_t kRanksShown = 8;

int64_t stride_of(const std::vector<int>& ranks) {
  const int64_t stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 1;
  if (stride <= 0 || ranks[0] / stride % std::ssize(ranks) != 0) return 0;
  const auto is_uneven = [&](int a, int b) { return b - a != stride; };
  return std::ranges::adjacent_find(ranks, is_uneven) == ranks.end() ? stride : 0;
}

// A rank knows only its own groups. If each is a row of one grid, the grid tells the groups of all the others.
std::vector<int> ranks_of_grid(const std::vector<const Team*>& teams, std::map<int64_t, int64_t>& strides) {
  std::set<int64_t> bounds;
  for (const Team* team : teams) bounds.insert({team->stride, team->stride * team->members().count});
  if (bounds.contains(0)) return {};
  if (std::ranges::adjacent_find(bounds, [](int64_t a, int64_t b) { return b % a != 0; }) != bounds.end()) return {};

  std::set<int> ranks{teams[0]->group->ranks[0]};
  for (const Team* team : teams) {
    const auto [count, stride] = team->members();
    std::set<int64_t> firsts;
    for (const int rank : ranks) firsts.insert(rank - rank / stride % count * stride);
    for (const int64_t first : firsts) {
      for (int64_t i = 0; i < count; ++i) ranks.insert(static_cast<int>(first + i * stride));
    }
  }
  for (const Team* team : teams) {
    strides[team->stride] = std::distance(ranks.begin(), ranks.find(*ranks.begin() + static_cast<int>(team->stride)));
  }
  return {ranks.begin(), ranks.end()};
}

Circle draw_circle(const std::vector<const Team*>& teams, bool is_wired) {
  Circle circle{.slice = {}, .is_wired = is_wired, .hash = ir::Hash().add(is_wired)};
  std::vector<int> ranks = teams[0]->group->ranks;
  if (std::ranges::all_of(teams, [&](const Team* team) { return team->group->ranks == ranks; })) {
    circle.slice.strides[teams[0]->stride] = 1;
  } else {
    ranks = ranks_of_grid(teams, circle.slice.strides);
  }
  for (const int rank : ranks) {
    const std::optional<int64_t> device = teams[0]->liaison ? teams[0]->liaison->device_of(rank) : rank;
    if (!device) return {};
    circle.slice.devices.push_back(*device);
    circle.hash.add(rank).add(*device);
  }
  return circle;
}

}  // namespace

Team::Team(peers::Group members, std::shared_ptr<peers::Liaison> liaison, std::chrono::milliseconds timeout)
    : group(std::make_shared<const peers::Group>(std::move(members))),
      liaison(std::move(liaison)),
      stride(stride_of(group->ranks)),
      timeout(timeout) {}

std::string describe(const Collective& collective) {
  const std::vector<int>& ranks = collective.seat.group->ranks;
  std::string text = c10::str(collective.op, "()");
  if (collective.type.dtype != ir::DType::Undefined) {
    text += c10::str(" of ", c10::getDtypeNames(collective.type.dtype).first, c10::IntArrayRef(collective.type.shape));
  }
  text += c10::str(", issued at ", collective.line, " as collective ", collective.seat.sequence, " of the ranks ");
  text += c10::Join(", ", std::span(ranks).first(std::min(ranks.size(), kRanksShown)));
  return ranks.size() > kRanksShown ? c10::str(text, " and ", ranks.size() - kRanksShown, " more") : text;
}

std::exception_ptr failure_of(const Collective& collective, const peers::Verdict& verdict, bool has_timed_out) {
  std::string reason = "another rank timed out waiting for it";
  if (verdict.outcome == peers::Outcome::Lost) {
    reason = c10::str("rank ", verdict.lost, " has died, or has left without issuing it");
  } else if (verdict.outcome == peers::Outcome::Differs) {
    reason = "mismatch: another rank issued a different op, size, dtype or root in its place, or its input had failed";
  } else if (has_timed_out) {
    reason = c10::str("timeout: not all ranks issued it within ", collective.team->timeout.load().count(), " ms");
  }
  return std::make_exception_ptr(
      c10::DistBackendError({__func__, __FILE__, __LINE__}, c10::str(describe(collective), ", failed: ", reason)));
}

std::shared_ptr<const Circle> circle_of(std::span<const Call* const> calls) {
  const bool is_wired = targets_tpu != 0;
  std::vector<const Team*> teams;
  ir::Hash key = ir::Hash().add(is_wired);
  for (const Call* call : calls) {
    if (!call->collective) continue;
    if (call->collective->is_pairwise && calls.size() > 1) return nullptr;
    const Team* team = call->collective->team.get();
    if (std::ranges::find(teams, team) != teams.end()) continue;
    teams.push_back(team);
    key.add(team->group->id);
  }
  if (teams.empty()) return nullptr;
  static auto& memo = *new Lru<Circle>(256);
  const auto circle = memo.find_or_make(key, [&] { return draw_circle(teams, is_wired); });
  return circle->slice.devices.empty() ? nullptr : circle;
}

std::vector<Calls> split_at_collectives(Calls run) {
  std::vector<Calls> pieces;
  for (Call& call : run) {
    if (pieces.empty() || links(call) || links(pieces.back().back())) pieces.emplace_back();
    pieces.back().push_back(std::move(call));
  }
  return pieces;
}

}  // namespace torchtpu::engine
