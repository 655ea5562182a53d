// Which bytes of an array are invalid, and through which failures.
#pragma once

#include <limits>

#include "engine/base/failure.h"

namespace torchtpu::engine {

// Bytes of an array, in row-major order.
struct ByteRange {
  int64_t begin = 0;
  int64_t end = std::numeric_limits<int64_t>::max();
};

struct TaintedRange {
  FailurePtr failure;
  ByteRange extent{};
};

// Null for a valid array.
using Taint = std::shared_ptr<const std::vector<TaintedRange>>;

Taint taint_of(FailurePtr failure);

// For an array that is computed from both: all of it is invalid if any of either is.
Taint mix(const Taint& a, const Taint& b);

// Where a view lies in the array that it is read from or written to.
struct ViewRegion {
  enum class Kind : uint8_t {
    None,
    Sparse,    // It has only some of the extent's bytes.
    Shuffled,  // It has them all,
    Exact,     // and in their order.
  } kind = Kind::None;
  ByteRange extent{};
  int64_t whole = 0;  // The bytes of that array.
};

Taint read_through(const ViewRegion& region, const Taint& whole);
Taint write_through(const ViewRegion& region, const Taint& whole, const Taint& part);

// Raises the failures of `taint`, if it has any.
void raise_if_tainted(const Taint& taint);

// Which results of a launch are invalid. It belongs to the device's queue until it is known, and never changes
// afterwards.
struct Validity {
  uint64_t launch = 0;
  bool is_known = false;
  bool may_be_tainted = false;  // Whether a result can be invalid though the program runs to its end.
  bool is_lost = false;         // The results have no data, and share one taint.
  std::vector<Taint> taints{};  // Empty if all results are valid.

  Taint taint(size_t result) const { return taints.empty() ? nullptr : taints[is_lost ? 0 : result]; }
};
using ValidityPtr = std::shared_ptr<const Validity>;

// For one array that no launch has made.
ValidityPtr validity_of(Taint taint, bool is_lost = false);

}  // namespace torchtpu::engine
