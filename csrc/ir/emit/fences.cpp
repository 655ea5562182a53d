#include "ir/emit/fences.h"

#include <bit>
#include <cmath>
#include <map>
#include <optional>
#include <unordered_map>

#include "ir/ops.h"

namespace torchtpu::ir {
namespace {

// What the compiler may take a value for, once it has moved reshapes and dropped what does nothing.
using Traits = uint32_t;
constexpr Traits kConstant = 1 << 0;
constexpr Traits kBroadcast = 1 << 1;
constexpr Traits kFromBool = 1 << 2;
constexpr Traits kWidened = 1 << 3;  // So a cast back may cancel.
constexpr Traits kShifted = 1 << 4;  // By a constant.
constexpr Traits kScaled = 1 << 5;   // By a constant.
constexpr Traits kProduct = 1 << 6;
constexpr Traits kQuotient = 1 << 7;
constexpr Traits kExponential = 1 << 8;
constexpr Traits kPower = 1 << 9;
constexpr Traits kRoot = 1 << 10;
constexpr Traits kNonNegative = 1 << 11;
constexpr Traits kScattered = 1 << 12;
constexpr Traits kArithmetic = kShifted | kScaled | kProduct | kQuotient | kExponential | kPower | kRoot | kNonNegative;

// The compiler writes these as formulas of its own, which may begin and end with anything.
bool is_expanded(Prim prim) { return is_elementwise(prim) && prim != Prim::Erf && name_of(prim).starts_with("chlo."); }

// The one number that `x` holds throughout, where that is plain to see.
std::optional<double> number_in(Value x) {
  while (x.node().prim == Prim::Broadcast || x.node().prim == Prim::Reshape) x = x.operand(0);
  const Node& node = x.node();
  if (node.prim == Prim::Size) return node.sizes[0][0];
  if (node.prim != Prim::Constant) return std::nullopt;
  if (x.dtype() == DType::Float) return std::bit_cast<float>(static_cast<uint32_t>(node.attrs[0][0]));
  return x.dtype() == DType::Double ? std::optional(std::bit_cast<double>(node.attrs[0][0])) : std::nullopt;
}

bool has_exact_reciprocal(Value x) {
  int exponent = 0;
  return std::abs(std::frexp(number_in(x).value_or(0), &exponent)) == 0.5 && std::abs(exponent) < 126;
}

class Fencer {
 public:
  explicit Fencer(bool for_tpu) : for_tpu_(for_tpu) {}

  Values operator()(Node node, Values operands) {
    rewrite_bodies(node, [&](const Function& body) { return fenced(body, for_tpu_); });
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!is_inexact(operands[i].dtype())) continue;
      if (traits(operands[i]) & matched(node, operands, i)) operands[i] = fence(operands[i]);
    }
    Values results = Builder::current().emit(std::move(node), operands);
    for (const Value result : results) traits(result);  // Now, so that no later question recurses far.
    return results;
  }

 private:
  // Adding -0.0 would not do: the compiler drops a constant 0 from a sum, and moves a sum into a scatter.
  Value fence(Value x) {
    const DType part = c10::toRealValueType(x.dtype());
    Value& zero = zeros_[part];
    if (!zero.defined()) zero = barrier({constant(part, 0)})[0];
    return x - (is_complex(x.dtype()) ? complex(zero, zero) : zero);
  }

  // The traits of operand `i` for which `node` would be rewritten.
  Traits matched(const Node& node, const Values& operands, size_t i) {
    const Traits other = operands.size() == 2 ? traits(operands[1 - i]) : 0;
    // A CPU fuses a multiplication with an addition wherever it computes the product again, and not elsewhere.
    const Traits contracted = for_tpu_ ? 0 : kProduct;
    switch (node.prim) {
      case Prim::Add:
      case Prim::Subtract: return contracted | kScattered | (other & kConstant ? kShifted : 0) | (other & kScaled);
      case Prim::Multiply:
      case Prim::Dot:
      case Prim::Convolution:
        return kFromBool | (other & (kConstant | kBroadcast | kScaled) ? kScaled : 0) |
               (other & (kExponential | kRoot));
      case Prim::Divide:
        if (i == 0) return kQuotient | kFromBool | (has_exact_reciprocal(operands[1]) ? kScaled : 0);
        return has_exact_reciprocal(operands[1]) ? 0 : kConstant | kQuotient | kExponential | kPower | kRoot;
      case Prim::Power: return i == 0 ? kArithmetic | kFromBool : 0;
      case Prim::Log: return kExponential | kPower | kRoot;
      case Prim::Sqrt: return kProduct;
      case Prim::Compare: {
        // `x < 0` is folded rightly, but what is left of a sign would then be taken for a mask.
        using enum Direction;
        const auto direction = static_cast<Direction>(node.attrs[0][0]);
        const bool asks_if_negative = i == 0 ? direction == GE || direction == LT : direction == LE || direction == GT;
        return asks_if_negative && (other & kConstant) ? kNonNegative : 0;
      }
      case Prim::Log1p:
      case Prim::Expm1:
      case Prim::Reduce:
      case Prim::ReduceWindow:
      case Prim::Scatter: return contracted;
      default: return is_expanded(node.prim) ? kArithmetic | kFromBool : 0;
    }
  }

  Traits traits(Value x) {
    const Node& node = x.node();
    if (const auto found = known_.find(&node); found != known_.end()) return found->second;
    Traits shared = is_elementwise(node.prim) ? kConstant | kBroadcast : 0;
    for (size_t i = 0; shared && i < node.operands.size(); ++i) shared &= traits(x.operand(i));
    return known_[&node] = own_traits(x) | shared | (node.is_foldable ? kConstant : 0);
  }

  Traits own_traits(Value x) {
    const Node& node = x.node();
    const auto of = [&](size_t i) { return traits(x.operand(i)); };
    // Beside a constant that may be `identity`, an operand may be all that is left. Otherwise the result is `changed`.
    const auto beside_constant = [&](double identity, Traits changed) {
      Traits found = 0;
      for (const size_t i : {0, 1}) {
        if (!(of(i) & kConstant)) continue;
        found |= changed | (number_in(x.operand(i)).value_or(identity) == identity ? of(1 - i) : 0);
      }
      return found;
    };
    // The CPU's formulas for functions are inlined, and many end with a multiplication.
    const Traits inlined = for_tpu_ ? 0 : kProduct;
    switch (node.prim) {
      case Prim::Reshape:
      case Prim::Transpose:
      case Prim::Reverse:
      case Prim::Slice:
      case Prim::DynamicSlice:
      case Prim::Gather:
      case Prim::Pad:
      case Prim::Bitcast:
      case Prim::Negate:
      case Prim::Real:
      case Prim::Imag: return of(0);
      case Prim::Broadcast: return of(0) | kBroadcast;
      case Prim::Abs: return of(0) | kNonNegative;
      case Prim::DynamicUpdateSlice:
      case Prim::Complex: return of(0) | of(1);
      case Prim::Concatenate: {
        Traits found = 0;
        for (size_t i = 0; i < node.operands.size(); ++i) found |= of(i);
        return found;
      }
      case Prim::Maximum:
      case Prim::Minimum: return ((of(0) | of(1)) & (kArithmetic | kFromBool)) | kNonNegative;
      case Prim::Select: return ((of(1) | of(2)) & (of(0) & kConstant ? ~Traits{0} : kProduct)) | kNonNegative;
      case Prim::Convert: {
        const DType source = x.operand(0).dtype();
        if (source == DType::Bool) return kFromBool;
        if (item_size(source) < item_size(x.dtype())) return of(0) | kWidened;
        return of(0) & kWidened ? of(0) : of(0) & kFromBool;
      }
      case Prim::Add:
      case Prim::Subtract: return beside_constant(0, kShifted);
      case Prim::Dot:
        if (product(take(x.operand(0).shape(), node.attrs[2])) > 1) return 0;
        [[fallthrough]];
      case Prim::Multiply: return kProduct | kNonNegative | beside_constant(1, kScaled);
      case Prim::Divide: return kQuotient | (of(1) & kConstant ? kProduct | beside_constant(1, kScaled) : 0);
      case Prim::Power: return kPower | kNonNegative | kProduct | (of(1) & kConstant ? kQuotient | kRoot | of(0) : 0);
      case Prim::Exp: return kExponential | kNonNegative | inlined;
      case Prim::Sqrt: return kRoot | kNonNegative;
      case Prim::Rsqrt: return kRoot | kNonNegative | inlined;
      case Prim::Logistic: return kQuotient;
      case Prim::Log:
      case Prim::Log1p:
      case Prim::Expm1:
      case Prim::Tanh:
      case Prim::Erf: return inlined;
      case Prim::Reduce:
      case Prim::ReduceWindow:
        if (x.numel() == x.operand(0).numel()) return of(0);
        return of(0) & kBroadcast ? kBroadcast | kScaled | kProduct : 0;
      case Prim::Scatter: return kScattered;
      case Prim::While:
      case Prim::Kernel: return inlined;
      default: return is_expanded(node.prim) ? kArithmetic : 0;
    }
  }

  const bool for_tpu_;
  std::map<DType, Value> zeros_;
  std::unordered_map<const Node*, Traits> known_;
};

}  // namespace

FunctionPtr fenced(const Function& function, bool for_tpu) { return rewrite(function, Fencer(for_tpu)); }

}  // namespace torchtpu::ir
