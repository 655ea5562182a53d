#include "ir/emit/cpu_rewrites.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/ops.h"

namespace torchtpu::ir {
namespace {

// The plugin sums up to `kWindow` terms along each dimension one by one, which makes a million for four dimensions.
constexpr int64_t kWindow = 32;
constexpr int64_t kMostInARow = 64;

// It adds all the terms of a thin product one by one, as PyTorch does unless both factors are vectors.
constexpr int64_t kBlock = 1024;
constexpr int64_t kLongProduct = 128 * kBlock;

// Sums a few dimensions at a time. Without the barriers the compiler joins the sums again.
Value summed_in_turns(Value x, Dims dims) {
  const auto sum = [](Value terms, const Dims& along) {
    return reduce({terms}, {constant(terms.dtype(), 0)}, along, [](const Values& v) { return Values{v[0] + v[1]}; })[0];
  };
  std::ranges::sort(dims, std::greater());
  Dims turn;
  int64_t in_a_row = 1;
  for (const int64_t dim : dims) {
    const int64_t window = std::min(x.size(dim), kWindow);
    if (in_a_row * window > kMostInARow) {
      x = barrier({sum(x, std::exchange(turn, {}))})[0];
      in_a_row = 1;
    }
    turn.insert(turn.begin(), dim);
    in_a_row *= window;
  }
  return sum(x, turn);
}

bool is_rounded_sum(const Node& node) {
  return node.prim == Prim::Reduce && node.types.size() == 1 && is_inexact(node.types[0].dtype) &&
         node.regions[0]->nodes().back().prim == Prim::Add;
}

// `x` over its batch dimensions, the others that are kept, and the terms.
Value by_terms(Value x, const Dims& batch, const Dims& summed) {
  const Dims kept = join(batch, complement(x.rank(), join(batch, summed)));
  return reshape(transpose(x, join(kept, summed)), join(take(x.shape(), kept), {product(take(x.shape(), summed))}));
}

// Splits the last dimension into blocks.
Value in_blocks(Value x) {
  const Dims none(x.rank(), 0);
  x = pad(x, 0, none, with(none, x.rank() - 1, -x.size(-1) & (kBlock - 1)));
  return reshape(x, join(with(x.shape(), x.rank() - 1, x.size(-1) / kBlock), {kBlock}));
}

// Gives an undefined value if the plugin's own product is exact enough.
Value long_product(const Node& node, Value a, Value b) {
  const std::vector<Dims>& dims = node.attrs;
  const int64_t rows = product(take(a.shape(), complement(a.rank(), join(dims[0], dims[2]))));
  const int64_t columns = product(take(b.shape(), complement(b.rank(), join(dims[1], dims[3]))));
  const int64_t terms = product(take(a.shape(), dims[2]));
  if (terms <= (rows * columns == 1 ? kMostInARow : kLongProduct) || std::min(rows, columns) > kBlock) return {};

  a = by_terms(a, dims[0], dims[2]);
  b = by_terms(b, dims[1], dims[3]);
  if (rows * columns == 1) {
    return reshape(summed_in_turns(a * reshape(b, a.shape()), {a.rank() - 1}), node.types[0].shape);
  }
  a = in_blocks(a);
  b = in_blocks(b);
  const Dims batch = range(std::ssize(dims[0]));
  const Contraction by_block{join({a.rank() - 2}, batch), join({b.rank() - 2}, batch), {a.rank() - 1}, {b.rank() - 1}};
  // Without the barrier the compiler joins the sum and the product again.
  return summed_in_turns(barrier({dot(a, b, by_block, node.dtype, static_cast<Precision>(dims[4][0]))})[0], {0});
}

// For groups of the batch, as in a grouped convolution's weight gradient, the plugin multiplies each group with the
// others' zeros, and so spreads a NaN to all of them. It keeps groups of features apart.
void group_by_features(Node& convolution, Values& operands) {
  Dims& groups = convolution.attrs[6];
  Dims& roles = convolution.attrs[0];
  const int64_t count = groups[1];
  const bool is_depthwise = operands[0].size(roles[0]) == count && operands[1].size(convolution.attrs[1][0]) == count;
  if (count == 1 || is_depthwise) return;
  const Value x = transpose(operands[0], roles);
  const int64_t batch = x.size(0) / count;
  const Dims spatial = take(x.shape(), range(2, x.rank()));
  const Value split = reshape(x, join({count, batch, x.size(1)}, spatial));
  operands[0] =
      reshape(transpose(split, join({1, 0}, range(2, split.rank()))), join({batch, count * x.size(1)}, spatial));
  roles = range(x.rank());
  groups = {count, 1};
}

// The plugin's rational function is a few ulps off near 1, and is 1 from 8 on, where float32 has room until 9. The
// gradient and the inverse both live on the distance from 1.
Value hyperbolic_tangent(Value x) {
  const Value size = 1 - 2 / (exp(2 * abs(x)) + 1);
  return select(abs(x) > 1, select(x < 0, -size, size), tanh(x));
}

// The values that a product reads, and something else too. They must be stored anyway, but the plugin would compute
// them again for each reader, which is slow within a transposition.
std::unordered_set<Id> shared_factors(const Function& function) {
  std::vector<Id> sources;  // Of each value, with reshapes and transposes undone.
  std::unordered_map<Id, int> readers;
  std::unordered_set<Id> factors;
  for (const Node& node : function.nodes()) {
    if (node.prim == Prim::Reshape || node.prim == Prim::Transpose) {
      sources.push_back(sources[node.operands[0]]);
      continue;
    }
    for (const Id operand : node.operands) {
      ++readers[sources[operand]];
      if (node.prim == Prim::Dot) factors.insert(sources[operand]);
    }
    for (Id i = 0; i < node.types.size(); ++i) sources.push_back(node.result + i);
  }
  std::erase_if(factors, [&](Id id) { return readers[id] == 1; });
  return factors;
}

Values replace(Node node, Values operands) {
  rewrite_bodies(node, rewrite_for_cpu);
  if (node.prim == Prim::Tanh && operands[0].dtype() == DType::Float) return {hyperbolic_tangent(operands[0])};
  if (is_rounded_sum(node)) return {summed_in_turns(operands[0], node.attrs[0])};
  if (node.prim == Prim::Convolution) group_by_features(node, operands);
  if ((node.prim == Prim::Dot || node.prim == Prim::Convolution) && is_inexact(node.dtype)) {
    // On some processors it keeps narrow operands for a library, which then refuses some layouts.
    for (Value& x : operands) x = x.to(node.dtype);
    const Value sum = node.prim == Prim::Dot ? long_product(node, operands[0], operands[1]) : Value();
    if (sum.defined()) return {sum};
  }
  return Builder::current().emit(std::move(node), operands);
}

}  // namespace

FunctionPtr rewrite_for_cpu(const Function& function) {
  const std::unordered_set<Id> stored = shared_factors(function);
  return rewrite(function, [&](const Node& node, const Values& operands) {
    const Values results = replace(node, operands);
    return stored.contains(node.result) && is_elementwise(node.prim) ? barrier(results) : results;
  });
}

}  // namespace torchtpu::ir
