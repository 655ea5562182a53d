// The factorisations that XLA offers, as ops of our own. torch.linalg is built from them by decompositions.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

Value matrices(Tensor a) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_inexact(a.dtype()) && item_size(a.dtype()) >= 4,
                              "expected float32, float64 or complex matrices, got ", a.dtype());
  return a.value();
}

Dims batch_of(Tensor a) { return take(a.shape(), range(a.rank() - 2)); }

Value solve_triangular(Tensor a, Tensor b, bool lower, bool unit_diagonal) {
  expect_same_dtype(a, b);
  return triangular_solve(matrices(a), b.value(), lower, unit_diagonal);
}

Outputs householder_qr(Tensor a) {
  const Type scales{a.dtype(), join(batch_of(a), {std::min(a.size(-2), a.size(-1))})};
  const Values result = custom_call("Qr", {matrices(a)}, {a.type(), scales});
  return {result[0], result[1]};
}

Value householder_product(Tensor reflectors, Tensor scales) {
  expect_same_dtype(reflectors, scales);
  return custom_call("ProductOfElementaryHouseholderReflectors", {matrices(reflectors), scales.value()},
                     {reflectors.type()})[0];
}

Outputs hermitian_eigen(Tensor a) {
  const Type values{c10::toRealValueType(a.dtype()), join(batch_of(a), {a.size(-1)})};
  // Jacobi's method: the lower triangle, sorted values, at most 100 sweeps, and this tolerance.
  const char* config = values.dtype == DType::Double ? "1,1,100,1e-15" : "1,1,100,1e-7";
  const Values result = custom_call("Eigh", {matrices(a)}, {a.type(), values}, config);
  return {result[1], result[0]};
}

const Family kFamily{[] {
  own_op("lower_cholesky(Tensor a) -> Tensor", [](Tensor a) { return cholesky(matrices(a)); });
  own_op("solve_triangular(Tensor a, Tensor b, bool lower, bool unit_diagonal) -> Tensor", solve_triangular);
  own_op("householder_qr(Tensor a) -> (Tensor, Tensor)", householder_qr);
  own_op("householder_product(Tensor reflectors, Tensor scales) -> Tensor", householder_product);
  own_op("hermitian_eigen(Tensor a) -> (Tensor, Tensor)", hermitian_eigen);
}};

}  // namespace
}  // namespace torchtpu::lower
