// Pointwise transcendental and complex functions.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

using std::numbers::ln10;
using std::numbers::ln2;
using std::numbers::pi;

Value hypot(Value a, Value b) {
  const Value large = maximum(abs(a), abs(b));
  const Value ratio = minimum(abs(a), abs(b)) / large;
  const Value length = select(large == 0, 0, large * sqrt(1 + ratio * ratio));
  return select((abs(a) == kInfinity) | (abs(b) == kInfinity), kInfinity, length);
}

// Exact for exact powers, which scripts rely on when they take the floor or the ceiling.
template <int Base>
Value logarithm(Value x) {
  const Value result = log(x) * (1 / (Base == 2 ? ln2 : ln10));
  return is_complex(x.dtype()) ? result : select(pow(Base, round(result)) == x, round(result), result);
}

// XLA adds log(1/2) to the argument, and that sum's rounding costs a large one its last digits.
Value half_exp(Value x) {
  const Value root = exp(0.5 * x);
  return 0.5 * root * root;
}

Value hyperbolic_cosine(Value x) {
  if (is_complex(x.dtype())) return cosh(x);
  const Value rising = half_exp(abs(x));
  return rising + 0.25 / rising;
}

Value hyperbolic_sine(Value x) {
  if (is_complex(x.dtype())) return sinh(x);
  const Value rising = half_exp(abs(x));
  return select(abs(x) > 1, copy_sign(rising - 0.25 / rising, x), sinh(x));
}

Value angle(Value x) {
  return is_complex(x.dtype()) ? atan2(imag(x), real(x)) : select(is_nan(x), x, (x < 0).to(x.dtype()) * pi);
}

Value times_logarithm(Value x, Value y, Value logarithm) { return select((x == 0) & ~is_nan(y), 0, x * logarithm); }

const Family kFamily{[] {
  pointwise("exp", ir::exp);
  pointwise("expm1", ir::expm1);
  pointwise("exp2", [](Value x) { return is_complex(x.dtype()) ? exp(x * ln2) : pow(2, x); });
  pointwise("log", ir::log);
  pointwise("log1p", ir::log1p);
  pointwise("log2", logarithm<2>);
  pointwise("log10", logarithm<10>);
  pointwise("sqrt", ir::sqrt);
  pointwise("rsqrt", ir::rsqrt);
  pointwise("hypot", hypot);
  pointwise("xlogy", [](Value x, Value y) { return times_logarithm(x, y, log(y)); });
  pointwise("special_xlog1py", [](Value x, Value y) { return times_logarithm(x, y, log1p(y)); });

  pointwise("sin", ir::sin);
  pointwise("cos", ir::cos);
  pointwise("tan", ir::tan);
  pointwise("asin", ir::asin);
  pointwise("acos", ir::acos);
  pointwise("atan", ir::atan);
  pointwise("atan2", [](Value y, Value x) { return atan2(y, x); });
  pointwise("sinh", hyperbolic_sine);
  pointwise("cosh", hyperbolic_cosine);
  pointwise("tanh", ir::tanh);
  pointwise("asinh", ir::asinh);
  pointwise("acosh", ir::acosh);
  pointwise("atanh", ir::atanh);

  pointwise("nextafter", [](Tensor a, Tensor b) { return next_after(a.as(expected().dtype), b.as(expected().dtype)); });

  pointwise("angle", angle);
  pointwise("_conj_physical", conjugate);
  pointwise("complex", [](Tensor re, Tensor im) { return complex(re.wide(), im.wide()); }).casts_to_out = false;
  pointwise("polar", [](Tensor r, Tensor t) { return complex(r.wide() * cos(t.wide()), r.wide() * sin(t.wide())); });
}};

}  // namespace
}  // namespace torchtpu::lower
