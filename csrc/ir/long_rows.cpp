#include "ir/long_rows.h"

#include <algorithm>
#include <numeric>

#include "ir/ops.h"

namespace torchtpu::ir {
namespace {

bool is_long(Value x) { return x.rank() == 2 && x.size(0) > 1 && x.size(1) >= kLongRow; }

// A matrix that was merged from more dimensions at its front, such as logits, has rows of its own.
bool is_made_long(Value x) {
  return is_long(x) && x.node().prim == Prim::Reshape && x.operand(0).shape().back() != x.size(1);
}

Value join_rows(const Values& parts) {
  int64_t width = kLanes;
  for (const Value part : parts) width = std::gcd(width, part.size(1));
  if (width == 1) return {};
  Values stacks;
  for (const Value part : parts) stacks.push_back(reshape(part, {part.size(0), part.size(1) / width, width}));
  return concatenate(stacks, 1);
}

}  // namespace

Value fold_long_rows(const Node& node, const Values& operands) {
  if (std::ranges::none_of(operands, is_made_long)) return {};
  const bool joins_rows = node.prim == Prim::Concatenate && node.attrs[0][0] == 1;
  const Value result = joins_rows                   ? join_rows(operands)
                       : node.prim == Prim::Convert ? Builder::current().emit(node, {operands[0].operand(0)})[0]
                                                    : Value();
  return result.defined() ? reshape(result, node.types[0].shape) : result;
}

}  // namespace torchtpu::ir
