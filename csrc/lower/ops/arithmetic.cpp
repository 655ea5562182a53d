// Pointwise arithmetic, comparisons, logic and bit operations.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

Value scaled(Value x, Tensor factor) { return factor.is_one() ? x : x * factor.checked(x.dtype()); }

Value trunc(Value x) { return is_float(x.dtype()) ? select(x < 0, ceil(x), floor(x)) : x; }

template <Value (*Round)(Value)>
Value rounded(Value x) {
  return is_float(x.dtype()) ? Round(x) : x;
}

Value round_to(Value x, int64_t decimals) {
  const double scale = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? round(x / scale) * scale : round(x * scale) / scale;
}

Value divisor(Value b) {
  if (!is_inexact(b.dtype()) && expected().numel() > 0) check_all(b != 0, "ZeroDivisionError");
  return b;
}

// Whether C's remainder `rest` differs from Python's, which takes the divisor's sign.
Value has_wrong_sign(Value rest, Value b) { return (rest != 0) & ((rest < 0) != (b < 0)); }

// For a sum or a remainder, unlike a product, the CPU rounds a scalar to the tensor's type first.
Value narrowed(Value x) { return x.rank() == 0 ? x.to(expected().dtype).to(x.dtype()) : x; }

Value fmod(Value a, Value b) { return narrowed(a) % divisor(narrowed(b)); }

Value remainder(Value a, Value b) {
  const Value rest = fmod(a, b);
  return select(has_wrong_sign(rest, b), rest + narrowed(b), rest);
}

Value floor_divide(Value a, Value b) {
  const Value rest = a % divisor(b);
  const Value borrow = has_wrong_sign(rest, b).to(a.dtype());
  if (!is_float(a.dtype())) return a / b - borrow;
  const Value quotient = (a - rest) / b - borrow;
  const Value whole = floor(quotient) + (quotient - floor(quotient) > 0.5).to(a.dtype());
  return select(b == 0, a / b, select(quotient == 0, copy_sign(quotient, a / b), whole));
}

Value divide(Value a, Value b, const std::optional<std::string>& rounding) {
  if (!rounding) return a / b;
  if (*rounding == "floor") return floor_divide(a, b);
  return trunc((a / divisor(b)).to(expected().dtype));
}

Value power(Value base, Value exponent) {
  if (is_complex(base.dtype())) return select(exponent == 0, 1, pow(base, exponent));
  if (is_float(base.dtype())) return pow(base, exponent);
  if (base.dtype() == DType::Bool) return base | ~exponent;
  // XLA's integer power looks at only six bits of the exponent.
  Value result = constant(base.dtype(), 1);
  Value square = base;
  for (int64_t bit = 0; bit < 8 * item_size(base.dtype()); ++bit, square = square * square) {
    result = result * select(((exponent >> bit) & 1) != 0, square, 1);
  }
  return select((exponent < 0) & (magnitude(base) != 1), 0, result);
}

Value power_by_constant(Value x, const Scalar& exponent) {
  if (exponent.equal(0) || exponent.equal(false)) return constant(x.dtype(), 1);
  if (exponent.equal(1) || exponent.equal(true)) return x;
  if (exponent.equal(2)) return x * x;
  if (exponent.equal(3)) return x * x * x;
  if (exponent.equal(0.5)) return sqrt(x);
  if (exponent.equal(-0.5)) return rsqrt(x);
  if (exponent.equal(-1)) return 1 / x;
  if (exponent.equal(-2)) return 1 / (x * x);
  return power(x, constant(x.dtype(), exponent));
}

Value signum(Value x) {
  if (is_complex(x.dtype())) return select(x == 0, 0, x / abs(x).to(x.dtype()));
  return x.dtype() == DType::Bool ? x : (x > 0).to(x.dtype()) - (x < 0).to(x.dtype());
}

Value bounded(Value x, Value low, Value high) {
  if (low.defined()) x = maximum(x, low);
  return high.defined() ? minimum(x, high) : x;
}

Value shift_right(Value x, Value bits) {
  return c10::isSignedType(x.dtype()) ? shift_right_arithmetic(x, bits) : x >> bits;
}

Value greatest_common_divisor(Value a, Value b) {
  const Dims shape = broadcast_shapes(a.shape(), b.shape());
  const auto unfinished = [](const Values& v) { return any(v[1], all_dims(v[1])); };
  return while_loop({broadcast(magnitude(a), shape), broadcast(magnitude(b), shape)}, unfinished, [](const Values& v) {
    return Values{select(v[1] == 0, v[0], v[1]), select(v[1] == 0, 0, v[0] % v[1])};
  })[0];
}

Value nan_to_num(Value x, std::optional<double> nan, std::optional<double> positive, std::optional<double> negative) {
  if (is_complex(x.dtype())) {
    return complex(nan_to_num(real(x), nan, positive, negative), nan_to_num(imag(x), nan, positive, negative));
  }
  if (!is_float(x.dtype())) return x;
  const DType dtype = c10::toRealValueType(expected().dtype);
  // The greatest finite number's bits come just before infinity's.
  const Value greatest = constant_bits(dtype, encode(kInfinity, dtype) - 1).to(x.dtype());
  const Value high = positive ? constant(x.dtype(), *positive) : greatest;
  const Value low = negative ? constant(x.dtype(), *negative) : -greatest;
  return select(is_nan(x), nan.value_or(0), select(x == kInfinity, high, select(x == -kInfinity, low, x)));
}

Value is_infinite(Value x) {
  if (is_complex(x.dtype())) return is_infinite(real(x)) | is_infinite(imag(x));
  return is_float(x.dtype()) ? abs(x) == kInfinity : constant(DType::Bool, false);
}

template <Prim P>
Value primitive(Value a, Value b) {
  return binary(P, a, b);
}

template <Prim P>
Value logical(Tensor a, Tensor b) {
  return binary(P, a.value().to(DType::Bool), b.value().to(DType::Bool));
}

template <Direction D>
Value comparison(Value a, Value b) {
  return compare(D, a, b);
}

const Family kFamily{[] {
  pointwise("add", [](Value a, Value b, Tensor alpha) { return narrowed(a) + scaled(narrowed(b), alpha); });
  pointwise("sub", [](Value a, Value b, Tensor alpha) { return narrowed(a) - scaled(narrowed(b), alpha); });
  pointwise("rsub", [](Value a, Value b, Tensor alpha) { return narrowed(b) - scaled(narrowed(a), alpha); });
  pointwise("mul", primitive<Prim::Multiply>);
  pointwise("div", primitive<Prim::Divide>);
  pointwise("div", divide);
  pointwise("floor_divide", floor_divide);
  pointwise("remainder", remainder);
  pointwise("fmod", fmod);
  pointwise("pow.Tensor_Tensor pow.Scalar", power);
  pointwise("pow.Tensor_Scalar", power_by_constant);
  pointwise("addcmul", [](Value x, Value a, Value b, Tensor value) { return x + scaled(a, value) * b; });
  pointwise("addcdiv", [](Value x, Value a, Value b, Tensor value) { return x + scaled(a, value) / b; });
  pointwise("lerp", lerp);
  pointwise("gcd", greatest_common_divisor);
  pointwise("lcm", [](Value a, Value b) { return magnitude(a / maximum(greatest_common_divisor(a, b), 1) * b); });

  pointwise("neg", [](Value x) { return -x; });
  pointwise("abs", magnitude);
  pointwise("reciprocal", [](Value x) { return 1 / x; });
  pointwise("sign sgn", signum);
  pointwise("signbit", sign_bit);
  pointwise("copysign", copy_sign);
  pointwise("ceil", rounded<ceil>);
  pointwise("floor", rounded<floor>);
  pointwise("round", rounded<round>);
  pointwise("round", round_to);
  pointwise("trunc", trunc);
  pointwise("frac", [](Value x) { return x - trunc(x); });
  pointwise("nan_to_num", nan_to_num);

  pointwise("maximum", primitive<Prim::Maximum>);
  pointwise("minimum", primitive<Prim::Minimum>);
  pointwise("fmax", [](Value a, Value b) { return select((a > b) | is_nan(b), a, b); });
  pointwise("fmin", [](Value a, Value b) { return select((a < b) | is_nan(b), a, b); });
  pointwise("clamp", bounded);
  pointwise("clamp_min", primitive<Prim::Maximum>);
  pointwise("clamp_max", primitive<Prim::Minimum>);
  pointwise("where.self", [](Tensor condition, Tensor a, Tensor b) {
    return select(condition.as(DType::Bool), a.as(expected().dtype), b.as(expected().dtype));
  });

  pointwise("eq", comparison<Direction::EQ>);
  pointwise("ne", comparison<Direction::NE>);
  pointwise("lt", comparison<Direction::LT>);
  pointwise("le", comparison<Direction::LE>);
  pointwise("gt", comparison<Direction::GT>);
  pointwise("ge", comparison<Direction::GE>);
  pointwise("isnan", is_nan);
  pointwise("isinf", is_infinite);
  pointwise("isposinf", [](Value x) { return is_infinite(x) & (x > 0); });
  pointwise("isneginf", [](Value x) { return is_infinite(x) & (x < 0); });

  pointwise("logical_and", logical<Prim::And>);
  pointwise("logical_or", logical<Prim::Or>);
  pointwise("logical_xor", logical<Prim::Xor>);
  pointwise("logical_not", [](Value x) { return x == 0; });
  pointwise("bitwise_and", primitive<Prim::And>);
  pointwise("bitwise_or", primitive<Prim::Or>);
  pointwise("bitwise_xor", primitive<Prim::Xor>);
  pointwise("bitwise_not", [](Value x) { return ~x; });
  pointwise("bitwise_left_shift __lshift__", primitive<Prim::ShiftLeft>);
  pointwise("bitwise_right_shift __rshift__", shift_right);
}};

}  // namespace
}  // namespace torchtpu::lower
