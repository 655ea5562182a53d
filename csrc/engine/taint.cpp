#include "engine/taint.h"

#include <algorithm>

namespace torchtpu::engine {
namespace {

using Stains = std::vector<Stain>;

// These keep a taint small however often ops fail. A failure that is left out stays on the list of the unseen.
constexpr size_t kMostCauses = 8;
constexpr size_t kMostStains = 1024;

bool is_whole(const Stain& stain) { return stain.extent.begin == 0 && stain.extent.end == Extent().end; }

Taint share(Stains stains) { return stains.empty() ? nullptr : std::make_shared<const Stains>(std::move(stains)); }

// Those that the user has yet to see come first.
std::vector<FailurePtr> causes_of(const Stains& stains) {
  std::vector<FailurePtr> causes;
  for (const bool is_second_pass : {false, true}) {
    for (const Stain& stain : stains) {
      if (causes.size() == kMostCauses) break;
      if (!is_second_pass && stain.failure->is_seen) continue;
      if (std::ranges::find(causes, stain.failure) == causes.end()) causes.push_back(stain.failure);
    }
  }
  return causes;
}

Taint smear(const Stains& stains) {
  Stains whole;
  for (FailurePtr& cause : causes_of(stains)) whole.push_back({std::move(cause)});
  return share(std::move(whole));
}

void add(Stains& stains, const FailurePtr& failure, Extent extent) {
  if (extent.begin >= extent.end) return;
  const auto touching = std::ranges::find_if(stains, [&](const Stain& stain) {
    return stain.failure == failure && stain.extent.begin <= extent.end && extent.begin <= stain.extent.end;
  });
  if (touching == stains.end()) return stains.push_back({failure, extent});
  touching->extent = {std::min(touching->extent.begin, extent.begin), std::max(touching->extent.end, extent.end)};
}

}  // namespace

Taint taint_of(FailurePtr failure) { return share({{std::move(failure)}}); }

Taint mix(const Taint& a, const Taint& b) {
  if (!a || !b || a == b) {
    const Taint& only = a ? a : b;
    return !only || std::ranges::all_of(*only, is_whole) ? only : smear(*only);
  }
  Stains both = *a;
  both.insert(both.end(), b->begin(), b->end());
  return smear(both);
}

Taint read_through(const Window& window, const Taint& whole) {
  if (!whole) return nullptr;
  const auto [begin, end] = window.extent;
  Stains inside;
  for (const auto& [failure, extent] : *whole) {
    const Extent part{std::max(extent.begin, begin) - begin, std::min(extent.end, end) - begin};
    if (part.begin < part.end) inside.push_back({failure, part});
  }
  return window.kind == Window::Kind::Exact ? share(std::move(inside)) : smear(inside);
}

Taint write_through(const Window& window, const Taint& whole, const Taint& part) {
  const auto [begin, end] = window.extent;
  Stains stains = whole ? *whole : Stains();
  if (window.kind != Window::Kind::Sparse) {
    for (const auto& [failure, extent] : std::exchange(stains, {})) {
      const Extent before{extent.begin, std::min(extent.end, begin)};
      const Extent after{std::max(extent.begin, end), std::min(extent.end, window.whole)};
      for (const Extent rest : {before, after}) {
        if (rest.begin < rest.end) stains.push_back({failure, rest});
      }
    }
  }
  for (const auto& [failure, extent] : part ? *part : Stains()) {
    const Extent placed{begin + extent.begin, begin + std::min(extent.end, end - begin)};
    add(stains, failure, window.kind == Window::Kind::Exact ? placed : window.extent);
  }
  return stains.size() > kMostStains ? smear(stains) : share(std::move(stains));
}

void raise_if_tainted(const Taint& taint) {
  if (taint) raise(causes_of(*taint));
}

VerdictPtr verdict_of(Taint taint, bool is_lost) {
  return std::make_shared<const Verdict>(
      Verdict{.is_known = true, .is_suspect = true, .is_lost = is_lost, .taints = {std::move(taint)}});
}

}  // namespace torchtpu::engine
