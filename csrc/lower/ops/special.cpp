// Special functions.
#include "lower/ops/special.h"

#include "lower/common.h"

namespace torchtpu::lower {

// XLA's float32 expansion, which any backend may use, clamps its argument and so stays just short of 1. GELU would
// multiply what is left by a large number.
Value error_function(Value x) {
  constexpr double kRoundsToOne = 3.9192;
  return x.dtype() == DType::Float ? select(x > kRoundsToOne, 1, select(x < -kRoundsToOne, -1, erf(x))) : erf(x);
}

namespace {

using std::numbers::pi;
using std::numbers::sqrt2;

// 1 + r(1) x (1 + r(2) x (1 + ...)): a power series, given by the ratio of each coefficient to the one before.
Value series(Value x, int terms, double (*ratio)(double)) {
  Value total = constant(x.dtype(), 1);
  for (int k = terms; k > 0; --k) total = 1 + ratio(k) * x * total;
  return total;
}

// For q > 0. XLA's expansion breaks down once a term leaves the type's range, and there the leading ones are enough.
Value positive_zeta(Value s, Value q) {
  const Value sum = zeta(s, q);
  const Value far = pow(q, 1 - s) / (s - 1) + 0.5 * pow(q, -s);
  return select((q == kInfinity) | is_nan(s), kNan, select(q > 1e8, far, select(is_nan(sum), pow(q, -s), sum)));
}

// XLA's zeta sums only a few terms directly, which is not enough to pass the negative ones, so reflect those.
Value hurwitz_zeta(Value s, Value q) {
  const Value positive_terms = positive_zeta(s, select(q > 0, q, q - floor(q)));
  const Value negative_terms =
      select(s % 2 == 0, constant(s.dtype(), 1), -1) * (positive_zeta(s, ceil(q) - q) - positive_zeta(s, 1 - q));
  const Value below_zero =
      select(q == floor(q), kInfinity, select(s == floor(s), positive_terms + negative_terms, kNan));
  return select(s == 1, kInfinity, select(s < 1, kNan, select(q <= 0, below_zero, positive_terms)));
}

Value digamma_with_poles(Value x) { return select(x == 0, copy_sign(constant(x.dtype(), kInfinity), -x), digamma(x)); }

Value polygamma(int64_t order, Value x) {
  if (order == 0) return digamma_with_poles(x);
  if (order == 1)
    return select(x == kInfinity, 0, select(x == -kInfinity, kNan, hurwitz_zeta(constant(x.dtype(), 2), x)));
  const double factorial = std::tgamma(order + 1);
  return (order % 2 == 1 ? factorial : -factorial) * hurwitz_zeta(constant(x.dtype(), order + 1), x);
}

Value bessel_i0e(Value x) {
  x = abs(x);
  const Value near = exp(-x) * series(x * x, 45, [](double k) { return 1 / (4 * k * k); });
  const Value far = rsqrt(x) * (1 / std::sqrt(2 * pi)) *
                    series(1 / x, 20, [](double k) { return (2 * k - 1) * (2 * k - 1) / (8 * k); });
  return select(x < 18, near, far);
}

Value erfcx(Value x) {
  const Value far = std::numbers::inv_sqrtpi / x * series(1 / (x * x), 20, [](double k) { return 0.5 - k; });
  return select(x < (x.dtype() == DType::Double ? 12.0 : 4.5), exp(x * x) * erfc(x), far);
}

// Near 0 the inverse error function has lost the digits of p, so Newton's method on the logarithm takes over.
Value normal_quantile(Value p) {
  const Value tail = minimum(p, 1 - p);
  const Value depth = -2 * log(tail);
  Value x = -sqrt(depth - log(2 * pi * depth));
  for (int step = 0; step < 4; ++step) {
    const Value scaled = erfcx(-x / sqrt2);
    x = x - (log(scaled / 2) + (depth - x * x) / 2) * scaled * std::sqrt(pi / 2);
  }
  x = select(tail == 0, -kInfinity, x);
  return select(tail > 0.02, sqrt2 * erf_inv(2 * p - 1), select(p < 0.5, x, -x));
}

// XLA's polynomial is a few digits short near 1, which the gradient exp(y * y) magnifies. One Newton step mends that.
Value inverse_erf(Value x) {
  const Value y = erf_inv(abs(x));
  const Value miss = select(abs(x) < 0.5, ir::erf(y) - abs(x), (1 - abs(x)) - ir::erfc(y));
  return copy_sign(select(abs(x) < 1, y - miss * exp(y * y) * (std::sqrt(pi) / 2), y), x);
}

const Family kFamily{[] {
  pointwise("erf", error_function);
  pointwise("erfc", ir::erfc);
  pointwise("erfinv", inverse_erf);
  pointwise("special_erfcx", erfcx);
  pointwise("special_ndtri", normal_quantile);
  // XLA's series misses the two zeros, which are the logarithms of 0! and 1!.
  pointwise("lgamma", [](Value x) { return select((x == 1) | (x == 2), 0, lgamma(x)); });
  pointwise("digamma", digamma_with_poles);
  pointwise("polygamma", polygamma);
  pointwise("special_zeta", hurwitz_zeta);
  pointwise("special_i0e", bessel_i0e);
  pointwise("special_i1e", bessel_i1e);
  pointwise("i0 special_modified_bessel_i0", [](Value x) { return exp(abs(x)) * bessel_i0e(x); });
  pointwise("special_i1 special_modified_bessel_i1", [](Value x) { return exp(abs(x)) * bessel_i1e(x); });
  pointwise("special_spherical_bessel_j0",
            [](Value x) { return select(x == 0, 1, select(abs(x) == kInfinity, 0, sin(x) / x)); });
}};

}  // namespace
}  // namespace torchtpu::lower
