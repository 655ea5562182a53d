#include "ir/unflatten.h"

#include "ir/ops.h"

namespace torchtpu::ir {
namespace {

// From this length on, the TPU compiler tiles a weight's gradient so much better over flat rows that the copies pay.
constexpr int64_t kLongSequence = 1024;

// The dimensions that a reshape has merged into the rows of the matrix `x`, or none.
Dims merged_rows(Value x) {
  if (x.rank() != 2 || x.node().prim != Prim::Reshape || x.size(0) < 2) return {};
  Dims rows;
  for (const int64_t size : x.operand(0).shape()) {
    if (product(rows) < x.size(0)) rows.push_back(size);
  }
  return product(rows) == x.size(0) && rows.size() > 1 && rows.back() < kLongSequence ? rows : Dims();
}

Value with_rows(Value x, const Dims& rows) { return reshape(x, join(rows, {x.size(1)})); }

Value emit(const Node& node, const Values& operands) { return Builder::current().emit(node, operands)[0]; }

Value elementwise(const Node& node, const Values& operands) {
  Dims rows;
  for (const Value x : operands) {
    const bool is_shared_by_rows =
        x.node().prim == Prim::Broadcast && (x.operand(0).rank() == 0 || x.node().attrs[0] == Dims{1});
    if (is_shared_by_rows) continue;
    if (merged_rows(x).empty()) return {};
    if (rows.empty()) rows = merged_rows(x);
  }
  if (rows.empty()) return {};
  Values parts;
  for (const Value x : operands) {
    parts.push_back(x.node().prim == Prim::Broadcast ? broadcast(x.operand(0), join(rows, {x.size(1)}))
                                                     : with_rows(x, rows));
  }
  return emit(node, parts);
}

Value matrix_product(Node node, Value a, Value b) {
  if (a.rank() != 2 || b.rank() != 2 || !node.attrs[0].empty() || node.attrs[2].size() != 1) return {};
  for (auto [x, summed] : {std::pair(&a, &node.attrs[2]), std::pair(&b, &node.attrs[3])}) {
    if (x->node().prim != Prim::Transpose) continue;
    *x = x->operand(0);
    *summed = {1 - summed->front()};
  }
  Dims rows = merged_rows(a);
  if (node.attrs[2][0] == 1) {
    if (rows.empty()) return {};
    node.attrs[2] = {std::ssize(rows)};
    return emit(node, {with_rows(a, rows), b});
  }
  // A weight's gradient, which sums over the rows of both.
  if (rows.empty()) rows = merged_rows(b);
  if (rows.empty() || node.attrs[3][0] != 0) return {};
  node.attrs[2] = node.attrs[3] = range(std::ssize(rows));
  return emit(node, {with_rows(a, rows), with_rows(b, rows)});
}

Value sum_of_rows(Node node, const Values& operands) {
  const Dims rows = merged_rows(operands[0]);
  if (rows.empty() || operands.size() != 2 || node.attrs[0] != Dims{0}) return {};
  node.attrs[0] = range(std::ssize(rows));
  return emit(node, {with_rows(operands[0], rows), operands[1]});
}

}  // namespace

Value unflatten(const Node& node, const Values& operands) {
  if (operands[0].rank() != 2) return {};
  const Value result = node.prim == Prim::Dot      ? matrix_product(node, operands[0], operands[1])
                       : node.prim == Prim::Reduce ? sum_of_rows(node, operands)
                       : is_elementwise(node.prim) ? elementwise(node, operands)
                                                   : Value();
  return result.defined() ? reshape(result, node.types[0].shape) : result;
}

}  // namespace torchtpu::ir
