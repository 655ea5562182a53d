// The collective primitives, and the three rewrites that make a program with them compilable.
#pragma once

#include <map>

#include "ir/builder.h"

namespace torchtpu::ir {

// With Only, all members but one bring zeros, and the result has that one's bits.
enum class Reduction : uint8_t { None, Sum, Product, Min, Max, And, Or, Xor, Only };

// Who takes part, in words that are the same on every rank: `count` ranks that lie `stride` apart, or 0 if unevenly.
struct Members {
  int64_t count;
  int64_t stride;
};

// Gathers, scatters and exchanges go along the first dimension. A permute gives the second member the first one's `x`.
Value collective(Prim prim, Value x, Members members, Reduction reduction = Reduction::None);

inline Members members_of(const Node& node) { return {node.attrs[0][0], node.attrs[0][1]}; }

// The devices that run one program together.
struct DeviceSlice {
  Dims devices;
  std::map<int64_t, int64_t> strides;  // For each stride among ranks, that among `devices`.
};

// As StableHLO's collectives, for chips that are wired to each other.
FunctionPtr over_interconnect(const Function& function, const DeviceSlice& slice);

// As calls of kHostTransportCall. Each takes an array and a token, and gives an array and the next token, which keeps
// them in order. For a reduce-scatter the host only exchanges the parts, since Gloo would reduce the whole array on
// every rank.
FunctionPtr through_host(const Function& function);

// As what they would give if every rank held the same data.
FunctionPtr as_if_ranks_equal(const Function& function);

}  // namespace torchtpu::ir
