#include "ir/passes/unpack.h"

#include <algorithm>
#include <map>
#include <optional>

#include "ir/long_rows.h"
#include "ir/ops.h"
#include "ir/passes/collectives.h"

namespace torchtpu::ir {
namespace {

// libtpu turns the gather of a shard up to this size into an all-reduce, which overlaps with nothing.
constexpr int64_t kSmallShard = 256 << 10;

// How many casts and scalings are looked through.
constexpr int kDepth = 8;

Value emit(const Node& node, const Values& operands) { return Builder::current().emit(node, operands)[0]; }

Dims trailing(Value x) { return {x.shape().begin() + 1, x.shape().end()}; }

bool is_uniform(Value x) { return x.node().prim == Prim::Broadcast && x.operand(0).rank() == 0; }

// The one array that `x` is a reshape of, or a function of element by element. Else an undefined value.
Value source_of(Value x) {
  if (x.node().prim == Prim::Reshape) return x.operand(0);
  Value source;
  for (size_t i = 0; is_elementwise(x.node().prim) && i < x.node().operands.size(); ++i) {
    if (is_uniform(x.operand(i))) continue;
    if (source.defined()) return {};
    source = x.operand(i);
  }
  return source;
}

// What `x` would be if its source were `other`, in the shape of `other`.
Value with_source(Value x, Value other) {
  if (x.node().prim == Prim::Reshape) return other;
  Values operands;
  for (size_t i = 0; i < x.node().operands.size(); ++i) {
    operands.push_back(is_uniform(x.operand(i)) ? broadcast(x.operand(i).operand(0), other.shape()) : other);
  }
  return emit(x.node(), operands);
}

// The elements of `x`, in the shape that they had before they were flattened.
Value unflattened(Value x, int depth = kDepth) {
  const Value source = depth > 0 ? source_of(x) : Value();
  const Value original = source.defined() ? unflattened(source, depth - 1) : x;
  return original.rank() > 0 && original.shape() != x.shape() ? with_source(x, original) : x;
}

// An array whose elements are those of its parts, each cut into `rows` rows and laid side by side.
struct Packed {
  int64_t rows;
  Dims widths;
  std::function<Value(size_t)> part;
};

std::optional<Packed> as_packed(Value x, int depth = kDepth) {
  if (x.node().prim == Prim::Concatenate) {
    Packed packed{product(take(x.shape(), range(x.node().attrs[0][0]))), {}, [x](size_t i) { return x.operand(i); }};
    for (size_t i = 0; i < x.node().operands.size(); ++i) packed.widths.push_back(x.operand(i).numel() / packed.rows);
    return packed;
  }
  const Value source = depth > 0 ? source_of(x) : Value();
  std::optional<Packed> packed = source.defined() ? as_packed(source, depth - 1) : std::nullopt;
  if (packed) packed->part = [x, inner = packed->part](size_t i) { return with_source(x, unflattened(inner(i))); };
  return packed;
}

// A slice that lies within one part of a packed array needs only that part.
Value slice_of_part(const Node& node, Value x) {
  const Dims& shape = node.types[0].shape;
  const int64_t dim = std::ranges::mismatch(shape, x.shape()).in1 - shape.begin();
  if (dim == x.rank() || node.sizes[1][dim] - node.sizes[0][dim] != shape[dim]) return {};
  const int64_t rows = product(take(shape, range(dim)));
  const int64_t inner = x.numel() / rows / x.size(dim);
  const std::optional<Packed> packed = as_packed(x);
  if (!packed || packed->rows != rows || product(shape) != rows * shape[dim] * inner) return {};
  int64_t start = node.sizes[0][dim] * inner;
  size_t i = 0;
  for (; start >= packed->widths[i]; ++i) start -= packed->widths[i];
  const int64_t limit = start + shape[dim] * inner;
  if (limit > packed->widths[i]) return {};
  return reshape(slice(reshape(packed->part(i), {rows, packed->widths[i]}), {0, start}, {rows, limit}), shape);
}

// The collective `node` of each of `parts`, as one collective. They differ only in their first dimension.
Values together(const Node& node, const Values& parts, int64_t rows_in, int64_t rows_out) {
  const Dims rest = trailing(parts[0]);
  Values stacks;
  for (const Value part : parts) stacks.push_back(reshape(part, join({rows_in, part.size(0) / rows_in}, rest)));
  const Value joined = concatenate(stacks, 1);
  const int64_t length = joined.size(1);
  const Value all =
      reshape(emit(node, {reshape(joined, join({rows_in * length}, rest))}), join({rows_out, length}, rest));
  Values results;
  Dims starts(all.rank(), 0);
  for (const Value stack : stacks) {
    results.push_back(slice(all, starts, join({rows_out, starts[1] + stack.size(1)}, rest)));
    starts[1] += stack.size(1);
  }
  return results;
}

// FSDP gathers a weight again for the backward pass. XLA would merge the two, and so keep the whole model in memory.
class Repeats {
 public:
  Value set_apart(Value x) {
    Value root = x;
    for (Value source; (source = source_of(root)).defined();) root = source;
    for (int64_t earlier = counts_[&root.node()]++; earlier > 0; --earlier) x = barrier({x})[0];
    return x;
  }

 private:
  std::map<const Node*, int64_t> counts_;
};

Value unpack(const Node& node, Value x, Repeats& repeats) {
  const int64_t count = members_of(node).count;
  const bool gathers = node.prim == Prim::AllGather;
  const int64_t rows_in = node.prim == Prim::ReduceScatter || node.prim == Prim::AllToAll ? count : 1;
  const int64_t rows_out = gathers || node.prim == Prim::AllToAll ? count : 1;
  std::optional<Packed> packed = as_packed(x);
  // A packed array with as many parts as ranks would make the program grow with the slice.
  if (!packed || packed->rows != rows_in || node.prim == Prim::AllToAll) {
    packed = {rows_in, {x.numel() / rows_in}, [x](size_t) { return x; }};
  }

  Values parts;
  std::vector<std::vector<size_t>> batches;
  const auto is_small = [&](Value part) { return part.type().bytes() / (gathers ? 1 : count) <= kSmallShard; };
  for (size_t i = 0; i < packed->widths.size(); ++i) {
    if (packed->widths[i] == 0) continue;
    Value part = unflattened(packed->part(i));
    if (gathers) part = repeats.set_apart(part);
    if (part.size(0) % rows_in != 0) part = reshape(part, {part.numel()});
    if (part.rank() == 1 && part.numel() / rows_in >= kLongRow && part.numel() % (rows_in * kLanes) == 0) {
      part = reshape(part, {part.numel() / kLanes, kLanes});
    }
    const auto batch = std::ranges::find_if(batches, [&](const std::vector<size_t>& others) {
      return is_small(part) && is_small(parts[others[0]]) && trailing(parts[others[0]]) == trailing(part);
    });
    (batch == batches.end() ? batches.emplace_back() : *batch).push_back(parts.size());
    parts.push_back(part);
  }
  for (const std::vector<size_t>& batch : batches) {
    Values members;
    for (const size_t i : batch) members.push_back(parts[i]);
    const Values results = together(node, members, rows_in, rows_out);
    for (size_t i = 0; i < batch.size(); ++i) {
      parts[batch[i]] = reshape(results[i], {rows_out, results[i].numel() / rows_out});
    }
  }
  return reshape(concatenate(parts, 1), node.types[0].shape);
}

}  // namespace

FunctionPtr unpack_collectives(const Function& function) {
  Repeats repeats;
  return rewrite(function, [&](const Node& node, const Values& operands) {
    const Value result = is_collective(node.prim)   ? unpack(node, operands[0], repeats)
                         : node.prim == Prim::Slice ? slice_of_part(node, operands[0])
                                                    : Value();
    return result.defined() ? Values{result} : Builder::current().emit(node, operands);
  });
}

}  // namespace torchtpu::ir
