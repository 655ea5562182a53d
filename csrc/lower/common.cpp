#include "lower/common.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>

namespace torchtpu::lower {
namespace {

// The order that brings a gather's result, with the index's dimensions first, to have them at `dim`.
Dims index_dims_at(int64_t dim, int64_t index_rank, int64_t rank) {
  return join(join(range(index_rank, index_rank + dim), range(index_rank)), range(index_rank + dim, rank));
}

Addressing along(int64_t dim, int64_t rank) {
  const Dims others = complement(rank, {dim});
  return {{dim}, others, others};
}

}  // namespace

Precision precision_for(DType dtype) {
  if (dtype == DType::Double || dtype == DType::ComplexDouble)
    return Precision::Highest;  // The settings are float32's.
  if (dtype == DType::Half) return std::min(Context::current().precision(), Precision::High);
  return is_inexact(dtype) && item_size(dtype) >= 4 ? Context::current().precision() : Precision::Default;
}

void expect_float(const Tensor& x) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_float(x.dtype()), "expected a floating-point tensor, got ", x.dtype());
}

void expect_same_dtype(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(!a.defined() || !b.defined() || a.dtype() == b.dtype(), "expected tensors of the same dtype, got ",
              a.dtype(), " and ", b.dtype());
}

void expect_shape(const Tensor& x, const Dims& shape, std::string_view name) {
  TORCH_CHECK(!x.defined() || x.shape() == shape, "expected ", name, " of shape ", shape, ", got ", x.shape());
}

void expect_index_dtype(const Tensor& index) {
  TORCH_CHECK(index.dtype() == DType::Long || index.dtype() == DType::Int, "expected int64 or int32 indices, got ",
              index.dtype());
}

DType index_type(int64_t size) { return size > INT32_MAX ? DType::Long : DType::Int; }

Value checked_index(Value index, int64_t size, bool wrap, Fault fault) {
  if (index.numel() == 0) return index.to(index_type(size));
  if (index.dtype() != DType::Int || size > INT32_MAX) index = index.to(DType::Long);
  const Value limit = ir::size(size, index.dtype());
  const Value least = amin(index, all_dims(index));
  const Value greatest = amax(index, all_dims(index));
  const Value too_low = wrap ? least < -limit : least < 0;
  check(too_low | (greatest >= limit), select(too_low, least, greatest),
        {fault, wrap ? "expected indices in [-{0}, {0}), got {}" : "expected indices in [0, {0}), got {}", {size}});
  return (wrap ? select(index < 0, index + limit, index) : index).to(index_type(size));
}

void check_all(Value holds, const std::string& message, Fault fault) {
  if (holds.numel() > 0) check(any(~holds, all_dims(holds)), constant(DType::Long, 0), {fault, message, {}});
}

int64_t wrap_dim(int64_t dim, int64_t rank) { return c10::maybe_wrap_dim(dim, rank); }

Dims wrap_dims(const Dims& dims, int64_t rank) {
  Dims wrapped;
  for (const int64_t dim : dims) wrapped.push_back(wrap_dim(dim, rank));
  std::ranges::sort(wrapped);
  TORCH_CHECK(std::ranges::adjacent_find(wrapped) == wrapped.end(), "expected each dim once, got ", dims);
  return dims.empty() || rank == 0 ? range(rank) : wrapped;
}

Dims per_dimension(const Dims& values, int64_t count) {
  TORCH_CHECK(values.size() == 1 || std::ssize(values) == count, "expected 1 or ", count, " integers, got ", values);
  return values.size() == 1 ? Dims(count, values[0]) : values;
}

Value flatten(Value x) { return reshape(x, {x.numel()}); }

Value at_least_1d(Value x) { return x.rank() == 0 ? flatten(x) : x; }

Value unsqueeze(Value x, int64_t dim) {
  Dims shape = x.shape();
  shape.insert(shape.begin() + wrap_dim(dim, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value move_dim(Value x, int64_t from, int64_t to) {
  from = wrap_dim(from, x.rank());
  Dims order = complement(x.rank(), {from});
  order.insert(order.begin() + wrap_dim(to, x.rank()), from);
  return transpose(x, order);
}

Value narrow(Value x, int64_t dim, int64_t start, int64_t length) {
  dim = wrap_dim(dim, x.rank());
  return slice(x, with(Dims(x.rank(), 0), dim, start), with(x.shape(), dim, start + length));
}

Value narrow(Value x, int64_t dim, Value start, int64_t length) {
  Values starts(x.rank(), constant(start.dtype(), 0));
  starts[dim] = start;
  return dynamic_slice(x, starts, with(x.shape(), dim, length));
}

Value pick(Value x, int64_t dim, int64_t position) {
  return reshape(narrow(x, dim, position, 1), take(x.shape(), complement(x.rank(), {wrap_dim(dim, x.rank())})));
}

Value keep_dims(Value reduced, const Dims& shape, const Dims& dims, bool keep) {
  Dims kept = shape;
  for (const int64_t dim : dims) kept[dim] = 1;
  return keep ? reshape(reduced, kept) : reduced;
}

Value spread(Value reduced, const Dims& shape, const Dims& dims) {
  const Dims kept = complement(std::ssize(shape), dims);
  return broadcast(reshape(reduced, take(shape, kept)), shape, kept);
}

Value positions(const Dims& shape, int64_t dim) { return iota({index_type(shape[dim]), shape}, dim); }

Value positions(int64_t count) { return positions({count}, 0); }

Value plane_positions(const Dims& shape, const Dims& dims) {
  Value position = positions(shape, dims[0]);
  for (size_t i = 1; i < dims.size(); ++i)
    position = position * size(shape[dims[i]], position.dtype()) + positions(shape, dims[i]);
  return position;
}

Value take_along(Value x, int64_t dim, Value index) { return gather(x, unsqueeze(index, -1), along(dim, x.rank())); }

Value put_along(Value x, int64_t dim, Value index, Value updates, const Combiner& combine) {
  return scatter(x, unsqueeze(index, -1), updates, along(dim, x.rank()), combine);
}

Value take_rows(Value x, int64_t dim, Value index) {
  const Value rows = gather(x, unsqueeze(index, -1), {.indexed = {dim}});
  return transpose(rows, index_dims_at(dim, index.rank(), rows.rank()));
}

Value put_rows(Value x, int64_t dim, Value index, Value rows, const Combiner& combine) {
  const Value updates = transpose(rows, inverse(index_dims_at(dim, index.rank(), rows.rank())));
  return scatter(x, unsqueeze(index, -1), updates, {.indexed = {dim}}, combine);
}

Body as_body(const Combiner& combine) {
  return [combine](const Values& v) { return Values{combine(v[0], v[1])}; };
}

Value fold(Value x, const Dims& dims, const Scalar& initial, const Combiner& combine) {
  return reduce({x}, {constant(x.dtype(), initial)}, dims, as_body(combine))[0];
}

Value sum(Value x, const Dims& dims) { return fold(x, dims, 0, plus); }

Value mean(Value x, const Dims& dims) { return sum(x, dims) / count(x.shape(), dims, x.dtype()); }

Moments moments(Value x, const Dims& dims, DType stored) {
  const Value center = mean(x, dims);
  const Value deviation = x - spread(center, x.shape(), dims);
  const Value squares = mean(squared_magnitude(deviation), dims);
  if (stored != x.dtype()) return {center, squares};
  // Without digits to spare, the rounding of the first mean would pass for spread, as in a row of equal numbers.
  const Value drift = mean(deviation, dims);
  return {select(is_finite(abs(drift)), center + drift, center),
          select(is_finite(squares), maximum(squares - squared_magnitude(drift), 0), squares)};
}

Value amax(Value x, const Dims& dims) { return fold(x, dims, lowest(x.dtype()), greater_of); }

Value amin(Value x, const Dims& dims) { return fold(x, dims, highest(x.dtype()), lesser_of); }

Value any(Value x, const Dims& dims) { return sum(x.to(DType::Bool), dims); }

Value count(const Dims& shape, const Dims& dims, DType dtype) { return size(product(take(shape, dims)), dtype); }

// XLA rewrites a window that spans all earlier elements into a scan of linear cost.
Value scan(Value x, int64_t dim, const Scalar& initial, const Combiner& combine) {
  const int64_t length = x.size(dim);
  if (length <= 1) return x;
  const Dims ones(x.rank(), 1);
  const Dims zeros(x.rank(), 0);
  const Window window{with(ones, dim, length), ones, ones, with(zeros, dim, length - 1), zeros};
  return reduce_window({x}, {constant(x.dtype(), initial)}, window, as_body(combine))[0];
}

Value cumsum(Value x, int64_t dim) { return scan(x, dim, 0, plus); }

Body extreme_of(bool greatest) {
  return [greatest](const Values& v) {
    const Value a = v[0], b = v[2];
    const Value beats = (greatest ? a > b : a < b) | (is_nan(a) & ~is_nan(b));
    const Value ties = (a == b) | (is_nan(a) & is_nan(b));
    const Value first_wins = beats | (ties & (v[1] < v[3]));
    return Values{select(first_wins, a, b), select(first_wins, v[1], v[3])};
  };
}

Values pooled_pair(const Values& v) {
  const Values best = extreme_of(true)(v);
  return {best[0], select(is_nan(v[0]) & is_nan(v[2]), maximum(v[1], v[3]), best[1])};
}

Value is_nan(Value x) { return x != x; }  // NOLINT(misc-redundant-expression)

Value magnitude(Value x) { return x.dtype() != DType::Bool && c10::isSignedType(x.dtype()) ? abs(x) : x; }

Value squared_magnitude(Value x) { return is_complex(x.dtype()) ? real(x) * real(x) + imag(x) * imag(x) : x * x; }

Value conjugate(Value x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

Value clamp(Value x, const Term& low, const Term& high) { return minimum(maximum(x, low), high); }

Value sign_bit(Value x) {
  // A TPU has no float64 bit pattern, and float32 keeps the sign.
  return is_float(x.dtype()) ? bitcast(x.to(DType::Float), DType::Int) < 0 : x < 0;
}

Value copy_sign(Value x, Value sign) { return select(sign_bit(sign), -abs(x), abs(x)); }

Value log_add_exp(Value a, Value b) {
  if (is_complex(a.dtype())) {
    const Value high = select(real(a) > real(b), a, b), low = select(real(a) > real(b), b, a);
    return select(real(low) == -kInfinity, high, high + log1p(exp(low - high)));
  }
  return select((a == b) & ~is_finite(a), a, maximum(a, b) + log1p(exp(-abs(a - b))));
}

Value softmax(Value x, int64_t dim) {
  const Value weights = exp(x - spread(amax(x, {dim}), x.shape(), {dim}));
  return weights / spread(sum(weights, {dim}), x.shape(), {dim});
}

Value lerp(Value start, Value end, Value weight) {
  const Value is_near_start = abs(weight) < 0.5;
  return select(is_near_start, start, end) + select(is_near_start, weight, weight - 1) * (end - start);
}

Value matmul(Value a, Value b) {
  const Dims batch = range(a.rank() - 2);
  return dot(a, b, {batch, batch, {a.rank() - 1}, {a.rank() - 2}}, wide_type(a.dtype()), precision_for(a.dtype()));
}

}  // namespace torchtpu::lower
