#include "engine/calls/collective.h"

#include <algorithm>
#include <set>

#include "engine/base/lru.h"
#include "engine/base/settings.h"

namespace torchtpu::engine {
namespace {

constexpr size_t kRanksShown = 8;

int64_t stride_of(const std::vector<int>& ranks) {
  const int64_t stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 1;
  if (stride <= 0 || ranks[0] / stride % std::ssize(ranks) != 0) return 0;
  const auto is_uneven = [&](int a, int b) { return b - a != stride; };
  return std::ranges::adjacent_find(ranks, is_uneven) == ranks.end() ? stride : 0;
}

// A program's collectives must name the groups of all its ranks, but a rank knows only its own. If each of those is a
// row of one grid, as a DeviceMesh's are, the grid tells the others. Gives the ranks that the groups connect, or none
// if there is no such grid. `strides` gets each group's stride among those ranks.
std::vector<int> ranks_of_grid(const std::vector<const Communicator*>& comms, std::map<int64_t, int64_t>& strides) {
  std::set<int64_t> bounds;
  for (const Communicator* comm : comms) bounds.insert({comm->stride, comm->stride * comm->members().count});
  if (bounds.contains(0)) return {};
  if (std::ranges::adjacent_find(bounds, [](int64_t a, int64_t b) { return b % a != 0; }) != bounds.end()) return {};

  std::set<int> ranks{comms[0]->group->ranks[0]};
  for (const Communicator* comm : comms) {
    const auto [count, stride] = comm->members();
    std::set<int64_t> firsts;
    for (const int rank : ranks) firsts.insert(rank - rank / stride % count * stride);
    for (const int64_t first : firsts) {
      for (int64_t i = 0; i < count; ++i) ranks.insert(static_cast<int>(first + i * stride));
    }
  }
  for (const Communicator* comm : comms) {
    strides[comm->stride] = std::distance(ranks.begin(), ranks.find(*ranks.begin() + static_cast<int>(comm->stride)));
  }
  return {ranks.begin(), ranks.end()};
}

Clique make_clique(const std::vector<const Communicator*>& comms, bool has_interconnect) {
  Clique clique{.slice = {}, .has_interconnect = has_interconnect, .hash = ir::Hash().add(has_interconnect)};
  std::vector<int> ranks = comms[0]->group->ranks;
  if (std::ranges::all_of(comms, [&](const Communicator* comm) { return comm->group->ranks == ranks; })) {
    clique.slice.strides[comms[0]->stride] = 1;
  } else {
    ranks = ranks_of_grid(comms, clique.slice.strides);
  }
  for (const int rank : ranks) {
    const std::optional<int64_t> device = comms[0]->coordinator ? comms[0]->coordinator->device_of(rank) : rank;
    if (!device) return {};
    clique.slice.devices.push_back(*device);
    clique.hash.add(rank).add(*device);
  }
  return clique;
}

}  // namespace

Communicator::Communicator(peers::Group members, std::shared_ptr<peers::Coordinator> coordinator,
                           std::chrono::milliseconds timeout)
    : group(std::make_shared<const peers::Group>(std::move(members))),
      coordinator(std::move(coordinator)),
      stride(stride_of(group->ranks)),
      timeout(timeout) {}

std::string describe(const Collective& collective) {
  const std::vector<int>& ranks = collective.id.group->ranks;
  std::string text = c10::str(collective.op, "()");
  if (collective.type.dtype != ir::DType::Undefined) {
    text += c10::str(" of ", c10::getDtypeNames(collective.type.dtype).first, c10::IntArrayRef(collective.type.shape));
  }
  text += c10::str(", issued at ", collective.line, " as collective ", collective.id.sequence, " of the ranks ");
  text += c10::Join(", ", std::span(ranks).first(std::min(ranks.size(), kRanksShown)));
  return ranks.size() > kRanksShown ? c10::str(text, " and ", ranks.size() - kRanksShown, " more") : text;
}

std::exception_ptr failure_of(const Collective& collective, const peers::Decision& decision, bool has_timed_out) {
  std::string reason = "another rank timed out waiting for it";
  if (decision.outcome == peers::Outcome::Lost) {
    reason = c10::str("rank ", decision.lost, " has died, or has left without issuing it");
  } else if (decision.outcome == peers::Outcome::Differs) {
    reason = "mismatch: another rank issued a different op, size, dtype or root in its place, or its input had failed";
  } else if (has_timed_out) {
    reason = c10::str("timeout: not all ranks issued it within ", collective.comm->timeout.load().count(), " ms");
  }
  return std::make_exception_ptr(
      c10::DistBackendError({__func__, __FILE__, __LINE__}, c10::str(describe(collective), ", failed: ", reason)));
}

std::shared_ptr<const Clique> clique_of(std::span<const Call* const> calls) {
  const bool has_interconnect = targets_tpu != 0;
  std::vector<const Communicator*> comms;
  ir::Hash key = ir::Hash().add(has_interconnect);
  for (const Call* call : calls) {
    if (!call->collective) continue;
    if (call->collective->is_pairwise && calls.size() > 1) return nullptr;
    const Communicator* comm = call->collective->comm.get();
    if (std::ranges::find(comms, comm) != comms.end()) continue;
    comms.push_back(comm);
    key.add(comm->group->id);
  }
  if (comms.empty()) return nullptr;
  static auto& memo = *new Lru<Clique>(256);
  const auto clique = memo.find_or_make(key, [&] { return make_clique(comms, has_interconnect); });
  return clique->slice.devices.empty() ? nullptr : clique;
}

std::vector<Calls> split_at_collectives(Calls segment) {
  std::vector<Calls> pieces;
  for (Call& call : segment) {
    if (pieces.empty() || is_collective(call) || is_collective(pieces.back().back())) pieces.emplace_back();
    pieces.back().push_back(std::move(call));
  }
  return pieces;
}

}  // namespace torchtpu::engine
