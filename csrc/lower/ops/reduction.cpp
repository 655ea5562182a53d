// Reductions and scans.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

using OptionalDType = std::optional<DType>;

Dims dims_of(Value x, const Dims& dims) { return wrap_dims(dims, x.rank()); }

// As the CPU does, rounds to the result's type first and then accumulates in the wide one.
Value accumulable(Tensor x, DType result) { return x.as(result).to(wide_type(result)); }

DType sum_type(Tensor x, OptionalDType dtype) {
  return dtype.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::Long);
}

Value sum_over(Tensor x, const Dims& dims, bool, OptionalDType) {
  return sum(accumulable(x, expected().dtype), wrap_dims(dims, x.rank()));
}

Value mean_over(Tensor x, const Dims& dims, bool, OptionalDType) {
  return mean(x.as(wide_type(expected().dtype)), wrap_dims(dims, x.rank()));
}

Value product_over(Tensor x, const Dims& dims, DType result) {
  return fold(accumulable(x, result), wrap_dims(dims, x.rank()), 1, times).to(result);
}

Value ordered(Tensor x) {
  TORCH_CHECK_NOT_IMPLEMENTED(!is_complex(x.dtype()), "expected a real tensor, got ", x.dtype());
  return x.value();
}

template <Value (*Extreme)(Value, const Dims&)>
Value extreme_over(Tensor x, const Dims& dims, bool) {
  return Extreme(ordered(x), wrap_dims(dims, x.rank()));
}

template <Value (*Extreme)(Value, const Dims&)>
Value extreme_of_all(Tensor x) {
  TORCH_CHECK(x.numel() > 0, "expected a reduction dim for a tensor without elements");
  return Extreme(ordered(x), range(x.rank()));
}

template <bool Greatest>
Value position_of_extreme(Tensor x, std::optional<int64_t> dim, bool) {
  const Value values = dim ? at_least_1d(ordered(x)) : flatten(ordered(x));
  const int64_t along = wrap_dim(dim.value_or(0), values.rank());
  const Value places = positions(values.shape(), along);
  const Values initial{constant(x.dtype(), Greatest ? lowest(x.dtype()) : highest(x.dtype())),
                       constant(places.dtype(), highest(places.dtype()))};
  return reduce({values, places}, initial, {along}, extreme_of(Greatest))[1];
}

template <bool Greatest>
Outputs extreme_and_position(Tensor x, int64_t dim, bool keep) {
  return {extreme_over<Greatest ? amax : amin>(x, {dim}, keep), position_of_extreme<Greatest>(x, dim, keep)};
}

template <bool All>
Value truth(Tensor x, const std::optional<Dims>& dims, bool) {
  const Value values = x.as(DType::Bool);
  if (dims && dims->empty()) return values;
  return fold(values, dims_of(values, dims.value_or(Dims())), All, All ? times : plus);
}

template <bool All>
void add_truth(const std::string& name) {
  op(name, [](Tensor x) { return truth<All>(x, {}, false); });
  op(name + ".dim", [](Tensor x, int64_t dim, bool keep) { return truth<All>(x, Dims{dim}, keep); });
  op(name + ".dims", truth<All>);
}

// The CPU takes variances of float32 in float64, whose squares neither overflow nor vanish. A power of two that brings
// each group of `x` to a middling size does as much.
Value unit_for(Value x, const Dims& dims) {
  const Value peak = fold(abs(x), dims, 0, greater_of);
  const auto power = [&](double exponent) { return constant(peak.dtype(), std::exp2(exponent)); };
  return select(peak > power(48), power(80), select(peak < power(-32), power(-80), power(0)));
}

template <bool Root>
Outputs spread_and_mean(Tensor x, const Dims& over, const std::optional<Scalar>& correction, bool keep) {
  TORCH_CHECK(is_inexact(x.dtype()), "expected a floating-point or complex tensor, got ", x.dtype());
  const Dims dims = wrap_dims(over, x.rank());
  const Value wide = x.wide();
  const Value unit = unit_for(wide, dims);
  const Value scaled = wide * spread(1 / unit, x.shape(), dims).to(wide.dtype());
  const auto [center, biased] = moments(scaled, dims, x.dtype());
  const Value n = count(x.shape(), dims, unit.dtype());
  const Value variance = biased * n / maximum(n - correction.value_or(1).toDouble(), 0);
  const Value result = (Root ? sqrt(variance) : variance * unit) * unit;
  return {keep_dims(result, x.shape(), dims, keep).to(c10::toRealValueType(x.dtype())),
          keep_dims(center * unit.to(wide.dtype()), x.shape(), dims, keep).to(x.dtype())};
}

template <bool Root>
Output spread_only(Tensor x, const Dims& dims, const std::optional<Scalar>& correction, bool keep) {
  return spread_and_mean<Root>(x, dims, correction, keep)[0];
}

Value vector_norm(Tensor x, double order, const Dims& over, bool, OptionalDType dtype) {
  const Value values = x.as(wide_type(dtype.value_or(x.dtype())));
  const Dims dims = dims_of(values, over);
  if (order == 2) return sqrt(sum(squared_magnitude(values), dims));
  if (order == 1) return sum(abs(values), dims);
  if (order == 0) return sum((values != 0).to(DType::Long), dims);
  if (order == kInfinity) return fold(abs(values), dims, 0, greater_of);
  if (order == -kInfinity) return amin(abs(values), dims);
  return pow(sum(pow(abs(values), order), dims), 1 / order);
}

Value running(Value x, int64_t dim, const Scalar& initial, const Combiner& combine) {
  return reshape(scan(at_least_1d(x), wrap_dim(dim, x.rank()), initial, combine), x.shape());
}

// Among equal values the last position wins. Two scans, because XLA miscompiles one over values and positions.
template <bool Greatest>
void running_extreme(Tensor x, Tensor values, Tensor indices, int64_t dim) {
  const Value input = at_least_1d(ordered(x));
  dim = wrap_dim(dim, x.rank());
  const Value best =
      running(input, dim, Greatest ? lowest(x.dtype()) : highest(x.dtype()), Greatest ? greater_of : lesser_of);
  values.assign(best);
  indices.assign(
      running(select((input == best) | is_nan(input), positions(input.shape(), dim), 0), dim, 0, greater_of));
}

const Family kFamily{[] {
  op("sum.dim_IntList", sum_over);
  op("mean.dim", mean_over);
  op("prod.dim_int",
     [](Tensor x, int64_t dim, bool, OptionalDType) { return product_over(x, {dim}, expected().dtype); });
  op("prod.default", [](Tensor x, OptionalDType dtype) { return product_over(x, {}, sum_type(x, dtype)); });
  op("amax", extreme_over<amax>);
  op("amin", extreme_over<amin>);
  op("max.default", extreme_of_all<amax>);
  op("min.default", extreme_of_all<amin>);
  op("max.dim", extreme_and_position<true>);
  op("min.dim", extreme_and_position<false>);
  op("argmax", position_of_extreme<true>);
  op("argmin", position_of_extreme<false>);
  add_truth<true>("all");
  add_truth<false>("any");
  op("var.correction", spread_only<false>).casts_to_out = true;
  op("std.correction", spread_only<true>).casts_to_out = true;
  op("var_mean.correction", spread_and_mean<false>);
  op("std_mean.correction", spread_and_mean<true>);
  op("linalg_vector_norm", vector_norm);

  op("cumsum",
     [](Tensor x, int64_t dim, OptionalDType) { return running(accumulable(x, expected().dtype), dim, 0, plus); });
  op("cumprod",
     [](Tensor x, int64_t dim, OptionalDType) { return running(accumulable(x, expected().dtype), dim, 1, times); });
  op("_logcumsumexp", [](Tensor x, int64_t dim) {
    if (!is_complex(x.dtype())) expect_float(x);
    return running(x.wide(), dim, -kInfinity, log_add_exp).to(x.dtype());
  });
  op("_cummax_helper", running_extreme<true>);
  op("_cummin_helper", running_extreme<false>);
}};

}  // namespace
}  // namespace torchtpu::lower
