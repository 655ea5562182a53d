#include "engine/base/taint.h"

#include <algorithm>

namespace torchtpu::engine {
namespace {

using Ranges = std::vector<TaintedRange>;

// These keep a taint small however often ops fail. A failure that is left out stays on the list of the unseen.
constexpr size_t kMostCauses = 8;
constexpr size_t kMostRanges = 1024;

bool is_whole(const TaintedRange& range) { return range.extent.begin == 0 && range.extent.end == ByteRange().end; }

Taint share(Ranges ranges) { return ranges.empty() ? nullptr : std::make_shared<const Ranges>(std::move(ranges)); }

// Those that the user has yet to see come first.
std::vector<FailurePtr> causes_of(const Ranges& ranges) {
  std::vector<FailurePtr> causes;
  for (const bool is_second_pass : {false, true}) {
    for (const TaintedRange& range : ranges) {
      if (causes.size() == kMostCauses) break;
      if (!is_second_pass && range.failure->is_seen) continue;
      if (std::ranges::find(causes, range.failure) == causes.end()) causes.push_back(range.failure);
    }
  }
  return causes;
}

Taint taint_whole(const Ranges& ranges) {
  Ranges whole;
  for (FailurePtr& cause : causes_of(ranges)) whole.push_back({std::move(cause)});
  return share(std::move(whole));
}

void add(Ranges& ranges, const FailurePtr& failure, ByteRange extent) {
  if (extent.begin >= extent.end) return;
  const auto touching = std::ranges::find_if(ranges, [&](const TaintedRange& range) {
    return range.failure == failure && range.extent.begin <= extent.end && extent.begin <= range.extent.end;
  });
  if (touching == ranges.end()) return ranges.push_back({failure, extent});
  touching->extent = {std::min(touching->extent.begin, extent.begin), std::max(touching->extent.end, extent.end)};
}

}  // namespace

Taint taint_of(FailurePtr failure) { return share({{std::move(failure)}}); }

Taint mix(const Taint& a, const Taint& b) {
  if (!a || !b || a == b) {
    const Taint& only = a ? a : b;
    return !only || std::ranges::all_of(*only, is_whole) ? only : taint_whole(*only);
  }
  Ranges both = *a;
  both.insert(both.end(), b->begin(), b->end());
  return taint_whole(both);
}

Taint read_through(const ViewRegion& region, const Taint& whole) {
  if (!whole) return nullptr;
  const auto [begin, end] = region.extent;
  Ranges inside;
  for (const auto& [failure, extent] : *whole) {
    const ByteRange part{std::max(extent.begin, begin) - begin, std::min(extent.end, end) - begin};
    if (part.begin < part.end) inside.push_back({failure, part});
  }
  return region.kind == ViewRegion::Kind::Exact ? share(std::move(inside)) : taint_whole(inside);
}

Taint write_through(const ViewRegion& region, const Taint& whole, const Taint& part) {
  const auto [begin, end] = region.extent;
  Ranges ranges = whole ? *whole : Ranges();
  if (region.kind != ViewRegion::Kind::Sparse) {
    for (const auto& [failure, extent] : std::exchange(ranges, {})) {
      const ByteRange before{extent.begin, std::min(extent.end, begin)};
      const ByteRange after{std::max(extent.begin, end), std::min(extent.end, region.whole)};
      for (const ByteRange rest : {before, after}) {
        if (rest.begin < rest.end) ranges.push_back({failure, rest});
      }
    }
  }
  for (const auto& [failure, extent] : part ? *part : Ranges()) {
    const ByteRange placed{begin + extent.begin, begin + std::min(extent.end, end - begin)};
    add(ranges, failure, region.kind == ViewRegion::Kind::Exact ? placed : region.extent);
  }
  return ranges.size() > kMostRanges ? taint_whole(ranges) : share(std::move(ranges));
}

void raise_if_tainted(const Taint& taint) {
  if (taint) raise(causes_of(*taint));
}

ValidityPtr validity_of(Taint taint, bool is_lost) {
  return std::make_shared<const Validity>(
      Validity{.is_known = true, .may_be_tainted = true, .is_lost = is_lost, .taints = {std::move(taint)}});
}

}  // namespace torchtpu::engine
