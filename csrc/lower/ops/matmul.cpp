// Matrix products.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

Value product_of(Tensor a, Tensor b) {
  expect_same_dtype(a, b);
  TORCH_CHECK_NOT_IMPLEMENTED(a.dtype() != DType::Bool, "expected numbers, got Bool");
  return matmul(a.value(), b.value());
}

Value accumulate(Tensor addend, Value product, Tensor beta, Tensor alpha) {
  const DType dtype = product.dtype();
  if (!alpha.is_one()) product = product * alpha.checked(dtype);
  if (beta.is_one()) return product + addend.as(dtype);
  // With a beta of 0 the addend may be uninitialised, and its NaNs must not show.
  const Value factor = beta.checked(dtype);
  return product + select(factor == 0, 0, factor * addend.as(dtype));
}

Value add_product(Tensor addend, Tensor a, Tensor b, Tensor beta, Tensor alpha) {
  expect_same_dtype(addend, a);
  return accumulate(addend, product_of(a, b), beta, alpha);
}

Value contract(Value a, Value b, const Dims& a_dims, const Dims& b_dims) {
  TORCH_CHECK(a.dtype() == b.dtype(), "expected tensors of the same dtype, got ", a.dtype(), " and ", b.dtype());
  TORCH_CHECK_NOT_IMPLEMENTED(a.dtype() != DType::Bool, "expected numbers, got Bool");
  return dot(a, b, {{}, {}, a_dims, b_dims}, wide_type(a.dtype()), precision_for(a.dtype()));
}

template <bool Conjugate>
Value inner_product(Tensor a, Tensor b) {
  TORCH_CHECK(a.rank() == 1 && a.shape() == b.shape(), "expected 1-d tensors of one size, got ", a.shape(), " and ",
              b.shape());
  return contract(Conjugate ? conjugate(a.value()) : a.value(), b.value(), {0}, {0}).to(a.dtype());
}

Value add_matrix_vector(Tensor addend, Tensor matrix, Tensor vector, Tensor beta, Tensor alpha) {
  expect_same_dtype(addend, matrix);
  return accumulate(addend, contract(matrix.value(), vector.value(), {1}, {0}), beta, alpha);
}

Value add_summed_products(Tensor addend, Tensor a, Tensor b, Tensor beta, Tensor alpha) {
  TORCH_CHECK(a.rank() == 3 && b.rank() == 3 && a.size(0) == b.size(0) && a.size(2) == b.size(1),
              "expected batches of matrices that can be multiplied, got ", a.shape(), " and ", b.shape());
  expect_same_dtype(addend, a);
  const Value total = contract(a.value(), b.value(), {0, 2}, {0, 1});
  return broadcast(accumulate(addend, total, beta, alpha), total.shape()).to(a.dtype());
}

void expect_matrices(Tensor a, Tensor b) {
  TORCH_CHECK(a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0),
              "expected matrices that can be multiplied, got ", a.shape(), " and ", b.shape());
}

Value integer_product(Tensor a, Tensor b) {
  expect_matrices(a, b);
  TORCH_CHECK((a.dtype() == DType::Char || a.dtype() == DType::Byte) && b.dtype() == DType::Char,
              "expected int8 matrices, got ", a.dtype(), " and ", b.dtype());
  const DType dtype = a.dtype() == b.dtype() ? a.dtype() : DType::Int;
  return dot(a.as(dtype), b.as(dtype), {{}, {}, {1}, {0}}, DType::Int, Precision::Default);
}

Value scaled_product(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor bias, Tensor result_scale,
                     std::optional<DType> dtype, Ignored /*use_fast_accum*/) {
  expect_matrices(a, b);
  TORCH_CHECK(c10::isFloat8Type(a.dtype()) && c10::isFloat8Type(b.dtype()), "expected float8 matrices, got ", a.dtype(),
              " and ", b.dtype());
  if (a_scale.numel() != 1) expect_shape(a_scale, {a.size(0), 1}, "scale_a");
  if (b_scale.numel() != 1) expect_shape(b_scale, {1, b.size(1)}, "scale_b");
  expect_shape(bias, {b.size(1)}, "bias");
  const DType carrier = a.dtype() == b.dtype() ? a.dtype() : DType::BFloat16;  // It holds every float8 exactly.
  Value result = matmul(a.as(carrier), b.as(carrier)) * a_scale.as(DType::Float) * b_scale.as(DType::Float);
  if (bias.defined()) result = result + bias.as(DType::Float);
  const DType output = dtype.value_or(a.dtype());
  if (result_scale.defined() && c10::isFloat8Type(output)) result = result / result_scale.as(DType::Float);
  return result.to(output);
}

const Family kFamily{[] {
  op("mm.default bmm.default", product_of);
  op("addmm.default baddbmm.default", add_product);
  op("mm.dtype bmm.dtype", [](Tensor a, Tensor b, DType dtype) { return product_of(a, b).to(dtype); });
  op("addmm.dtype baddbmm.dtype", [](Tensor addend, Tensor a, Tensor b, DType dtype, Tensor beta, Tensor alpha) {
    return accumulate(addend, product_of(a, b), beta, alpha).to(dtype);
  });
  op("addmv", add_matrix_vector);
  op("addbmm", add_summed_products);
  op("dot", inner_product<false>);
  op("vdot", inner_product<true>);
  op("_int_mm", integer_product);
  op("_scaled_mm", scaled_product);
}};

}  // namespace
}  // namespace torchtpu::lower
