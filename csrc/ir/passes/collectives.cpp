#include "ir/passes/collectives.h"

#include "ir/ops.h"
#include "ir/passes/refill.h"
#include "ir/passes/unpack.h"

namespace torchtpu::ir {
namespace {

Reduction reduction_of(const Node& node) { return static_cast<Reduction>(node.attrs[1][0]); }

Value combine(Reduction reduction, Value a, Value b) {
  switch (reduction) {
    case Reduction::Product: return a * b;
    case Reduction::Min: return minimum(a, b);
    case Reduction::Max: return maximum(a, b);
    case Reduction::And: return a & b;
    case Reduction::Or: return a | b;
    case Reduction::Xor: return a ^ b;
    default: return a + b;
  }
}

Value rows_of(Value x, int64_t first, int64_t count) {
  return slice(x, with(Dims(x.rank(), 0), 0, first), with(x.shape(), 0, first + count));
}

// `all` has an array of `shape` from each member.
Value combine_all(Reduction reduction, Value all, const Dims& shape) {
  const int64_t count = all.numel() / product(shape);
  const Value rows = reshape(all, {count, product(shape)});
  Value result = rows_of(rows, 0, 1);
  // Halving keeps the program short on a large slice.
  for (Value rest = rows_of(rows, 1, count - 1); rest.size(0) > 0;) {
    const int64_t half = rest.size(0) / 2;
    if (rest.size(0) % 2 == 1) result = combine(reduction, result, rows_of(rest, 2 * half, 1));
    rest = combine(reduction, rows_of(rest, 0, half), rows_of(rest, half, half));
  }
  return reshape(result, shape);
}

FunctionPtr replace_collectives(const Function& function, const std::function<Value(const Node&, Value)>& replace) {
  return rewrite(function, [&](const Node& node, const Values& operands) {
    return is_collective(node.prim) ? Values{replace(node, operands[0])} : Builder::current().emit(node, operands);
  });
}

class Interconnect {
 public:
  explicit Interconnect(const DeviceSlice& slice) : slice_(slice) {}

  // A TPU holds 64-bit and complex numbers as pairs of words, and its collectives take only the words.
  Value emit(Prim prim, Value x, Members members, Reduction reduction) {
    if (is_complex(x.dtype())) {
      const Value first = emit(prim, real(x), members, reduction);
      return complex(first, emit(prim, imag(x), members, reduction));
    }
    const bool computes = reduction != Reduction::None && reduction != Reduction::Only;
    const bool is_wide = item_size(x.dtype()) == 8;
    // XLA's CPU backend has no bitwise reduction, so a TPU's could not be checked.
    if (computes && (is_wide || reduction >= Reduction::And)) return reduce_here(prim, x, members, reduction);
    if (is_wide) return in_words(prim, x, members, reduction);
    if (reduction == Reduction::Only) {
      const DType word = unsigned_type(item_size(x.dtype()));
      const bool is_bool = x.dtype() == DType::Bool;
      const Value bits = emit(prim, is_bool ? x.to(word) : bitcast(x, word), members, Reduction::Sum);
      return is_bool ? bits != 0 : bitcast(bits, x.dtype());
    }
    Node node = describe(prim, x.dtype(), members, reduction);
    node.attrs.push_back({std::ssize(slice_.devices), slice_.strides.at(members.stride), ++channels_});
    return Builder::current().emit(std::move(node), {x})[0];
  }

  static Node describe(Prim prim, DType dtype, Members members, Reduction reduction) {
    Node node{.prim = prim, .attrs = {{members.count, members.stride}, {static_cast<int64_t>(reduction)}}};
    if (reduction == Reduction::None || reduction == Reduction::Only) return node;
    node.regions = {make_function({{dtype, {}}, {dtype, {}}},
                                  [&](const Values& v) { return Values{combine(reduction, v[0], v[1])}; })};
    return node;
  }

 private:
  Value in_words(Prim prim, Value x, Members members, Reduction reduction) {
    const auto moved = [&](Value word) { return emit(prim, word, members, reduction).to(x.dtype()); };
    if (is_float(x.dtype())) {
      const Value high = x.to(DType::Float);
      const Value first = moved(high);
      const Value rest = moved(select(is_finite(high), x - high.to(x.dtype()), 0).to(DType::Float));
      return select(rest == 0, first, first + rest);
    }
    const Value low = moved(x.to(DType::UInt32));
    return low | moved((x >> 32).to(DType::UInt32)) << 32;
  }

  Value reduce_here(Prim prim, Value x, Members members, Reduction reduction) {
    const bool scatters = prim == Prim::ReduceScatter;
    const Dims shape = scatters ? with(x.shape(), 0, x.size(0) / members.count) : x.shape();
    const Value all = emit(scatters ? Prim::AllToAll : Prim::AllGather, reshape(x, {x.numel()}), members, {});
    return combine_all(reduction, all, shape);
  }

  const DeviceSlice& slice_;
  int64_t channels_ = 0;
};

}  // namespace

Value collective(Prim prim, Value x, Members members, Reduction reduction) {
  return Builder::current().emit(Interconnect::describe(prim, x.dtype(), members, reduction), {x})[0];
}

FunctionPtr over_interconnect(const Function& function, const DeviceSlice& slice) {
  Interconnect interconnect(slice);
  return replace_collectives(*unpack_collectives(function), [&](const Node& node, Value x) {
    return interconnect.emit(node.prim, x, members_of(node), reduction_of(node));
  });
}

FunctionPtr through_host(const Function& function) {
  Value token;
  return replace_collectives(function, [&](const Node& node, Value x) {
    if (!token.defined()) token = constant(DType::Int, 0);
    const bool scatters = node.prim == Prim::ReduceScatter;
    const Type carried = scatters ? x.type() : node.types[0];
    const Values results = custom_call(kHostTransportCall, {refilled(x), token}, {carried, token.type()});
    token = results[1];
    return scatters ? combine_all(reduction_of(node), results[0], node.types[0].shape) : results[0];
  });
}

FunctionPtr as_if_ranks_equal(const Function& function) {
  return replace_collectives(function, [](const Node& node, Value x) {
    const int64_t count = members_of(node).count;
    const Dims& shape = node.types[0].shape;
    if (node.prim == Prim::ReduceScatter || node.prim == Prim::AllToAll) x = rows_of(x, 0, x.size(0) / count);
    if (node.prim == Prim::AllGather || node.prim == Prim::AllToAll) {
      return reshape(broadcast(x, join({count}, x.shape())), shape);
    }
    switch (reduction_of(node)) {
      case Reduction::Sum: return x * count;
      case Reduction::Product: return pow(x, count);
      case Reduction::Xor: return x * (count % 2);
      default: return x;
    }
  });
}

}  // namespace torchtpu::ir
