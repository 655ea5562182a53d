// Fourier transforms, one dimension at a time.
#include <algorithm>

#include "lower/common.h"

namespace torchtpu::lower {
namespace {

enum class Normalization : uint8_t { None, ByRoot, ByLength };

Value transform(Value x, int64_t dim, FftKind kind, int64_t length, Normalization normalization) {
  const Value result = move_dim(fft(move_dim(x, dim, -1), kind, length), -1, dim);
  // XLA's inverses divide by the length, and its forward transforms do not.
  const bool is_inverse = kind == FftKind::Inverse || kind == FftKind::RealInverse;
  const Value n = size(length, c10::toRealValueType(x.dtype()));
  switch (normalization) {
    case Normalization::None: return is_inverse ? result * n.to(result.dtype()) : result;
    case Normalization::ByRoot: return result * (is_inverse ? sqrt(n) : rsqrt(n)).to(result.dtype());
    default: return is_inverse ? result : result * (1 / n).to(result.dtype());
  }
}

Value transform_each(Value x, const Dims& dims, size_t count, FftKind kind, Normalization normalization) {
  for (size_t i = 0; i < count; ++i) x = transform(x, dims[i], kind, x.size(dims[i]), normalization);
  return x;
}

// The CPU puts the transformed dimensions innermost. Both groups keep the input's order, but for the `pinned` last.
Output laid_out(Value result, const TensorMeta& input, const Dims& dims, bool pinned) {
  Dims order = input.memory_order();
  std::ranges::stable_sort(order, {},
                           [&](int64_t dim) { return std::ranges::count(dims, dim) + (pinned && dim == dims.back()); });
  return {result, strides_in_order(result.shape(), order)};
}

Output complex_to_complex(Tensor x, const Dims& dims, Normalization normalization, bool forward) {
  TORCH_CHECK(is_complex(x.dtype()), "expected a complex tensor, got ", x.dtype());
  const FftKind kind = forward ? FftKind::Forward : FftKind::Inverse;
  return laid_out(transform_each(x.value(), dims, dims.size(), kind, normalization), x.meta(), dims, false);
}

Output real_to_complex(Tensor x, const Dims& dims, Normalization normalization, bool one_sided) {
  TORCH_CHECK(x.dtype() == DType::Float || x.dtype() == DType::Double, "expected float32 or float64, got ", x.dtype());
  const Value last = transform(one_sided ? x.value() : x.as(c10::toComplexType(x.dtype())), dims.back(),
                               one_sided ? FftKind::RealForward : FftKind::Forward, x.size(dims.back()), normalization);
  return laid_out(transform_each(last, dims, dims.size() - 1, FftKind::Forward, normalization), x.meta(), dims, true);
}

Output complex_to_real(Tensor x, const Dims& dims, Normalization normalization, int64_t length) {
  TORCH_CHECK(is_complex(x.dtype()), "expected a complex tensor, got ", x.dtype());
  const Value half = narrow(x.value(), dims.back(), 0, length / 2 + 1);
  const Value others = transform_each(half, dims, dims.size() - 1, FftKind::Inverse, normalization);
  const Dims first = take(dims, range(std::ssize(dims) - 1));
  const TensorMeta input =
      first.empty() ? x.meta() : TensorMeta{x.dtype(), x.shape(), laid_out(others, x.meta(), first, false).strides};
  return laid_out(transform(others, dims.back(), FftKind::RealInverse, length, normalization), input, {dims.back()},
                  true);
}

const Family kFamily{[] {
  op("_fft_c2c", complex_to_complex);
  op("_fft_r2c", real_to_complex);
  op("_fft_c2r", complex_to_real);
}};

}  // namespace
}  // namespace torchtpu::lower
