// Which bytes of a value are invalid, and through which failures.
#pragma once

#include <limits>

#include "engine/failure.h"

namespace torchtpu::engine {

// Bytes of a value, in row-major order.
struct Extent {
  int64_t begin = 0;
  int64_t end = std::numeric_limits<int64_t>::max();
};

struct Stain {
  FailurePtr failure;
  Extent extent{};
};

// Null for a valid value.
using Taint = std::shared_ptr<const std::vector<Stain>>;

Taint taint_of(FailurePtr failure);

// For a value that is computed from both: all of it is invalid if any of either is.
Taint mix(const Taint& a, const Taint& b);

// Where a view lies in the value that it is read from or written to.
struct Window {
  enum class Kind : uint8_t {
    None,
    Sparse,    // It has only some of the extent's bytes.
    Shuffled,  // It has them all,
    Exact,     // and in their order.
  } kind = Kind::None;
  Extent extent{};
  int64_t whole = 0;  // The bytes of that value.
};

Taint read_through(const Window& window, const Taint& whole);
Taint write_through(const Window& window, const Taint& whole, const Taint& part);

// Raises the failures of `taint`, if it has any.
void raise_if_tainted(const Taint& taint);

// What a launch has come to. It belongs to the device's queue until it is known, and never changes afterwards.
struct Verdict {
  uint64_t launch = 0;
  bool is_known = false;
  bool is_suspect = false;      // Whether a result can be invalid though the program runs to its end.
  bool is_lost = false;         // The results have no data, and share one taint.
  std::vector<Taint> taints{};  // Empty if all results are valid.

  Taint taint(size_t result) const { return taints.empty() ? nullptr : taints[is_lost ? 0 : result]; }
};
using VerdictPtr = std::shared_ptr<const Verdict>;

// For one value that no launch has made.
VerdictPtr verdict_of(Taint taint, bool is_lost = false);

}  // namespace torchtpu::engine
