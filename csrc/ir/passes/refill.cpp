#include "ir/passes/refill.h"

#include <algorithm>
#include <map>
#include <optional>

#include "ir/ops.h"

namespace torchtpu::ir {
namespace {

// The first element that `write` changes, if that is known and all the others follow it.
std::optional<int64_t> start_of(Value write) {
  const Value update = write.operand(1);
  int64_t start = 0;
  int64_t rows = 1;
  for (int64_t dim = 0; dim < write.rank(); ++dim) {
    const Node& index = write.operand(dim + 2).node();
    const int64_t spare = write.size(dim) - update.size(dim);
    if (spare > 0 && (rows > 1 || index.prim != Prim::Constant)) return std::nullopt;
    start = start * write.size(dim) + (spare > 0 ? std::clamp<int64_t>(index.attrs[0][0], 0, spare) : 0);
    rows *= update.size(dim);
  }
  return start;
}

}  // namespace

Value refilled(Value x, int depth) {
  if (depth > 0 && is_elementwise(x.node().prim) && x.operand(0).shape() == x.shape()) {
    Values operands{refilled(x.operand(0), depth - 1)};
    if (operands[0].is(x.operand(0))) return x;
    for (size_t i = 1; i < x.node().operands.size(); ++i) operands.push_back(x.operand(i));
    return Builder::current().emit(x.node(), operands)[0];
  }
  std::map<int64_t, Value> parts;
  int64_t written = 0;
  for (Value buffer = x; written < x.numel(); buffer = buffer.operand(0)) {
    if (buffer.node().prim == Prim::Reshape) continue;
    const auto start = buffer.node().prim == Prim::DynamicUpdateSlice ? start_of(buffer) : std::nullopt;
    if (!start || !parts.emplace(*start, buffer.operand(1)).second) return x;
    written += buffer.operand(1).numel();
  }
  Values flats;
  int64_t end = 0;
  for (const auto& [start, part] : parts) {
    if (start != end) return x;
    flats.push_back(reshape(part, {part.numel()}));
    end += part.numel();
  }
  return end == x.numel() && end > 0 ? reshape(concatenate(flats, 0), x.shape()) : x;
}

}  // namespace torchtpu::ir
