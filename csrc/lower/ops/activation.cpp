// Activation functions, softmax, and their gradients.
#include "lower/common.h"
#include "lower/ops/special.h"

namespace torchtpu::lower {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

constexpr double kGeluScale = sqrt2 * inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Value gelu_tanh(Value x) { return tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }

Value gelu(Value x, const std::string& approximate) {
  return 0.5 * x * (1 + (approximate == "tanh" ? gelu_tanh(x) : error_function(x * (1 / sqrt2))));
}

Value gelu_backward(Value grad, Value x, const std::string& approximate) {
  if (approximate != "tanh") {
    return grad * (0.5 * (1 + error_function(x * (1 / sqrt2))) + x * exp(-0.5 * x * x) * (inv_sqrtpi / sqrt2));
  }
  const Value t = gelu_tanh(x);
  return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * kGeluScale * (1 + 3 * kGeluCubic * (x * x)));
}

Value softplus(Value x, Value beta, Value threshold) {
  const Value scaled = x * beta;
  return select(scaled > threshold, x, log1p(exp(scaled)) / beta);
}

Value softplus_backward(Value grad, Value x, Value beta, Value threshold) {
  return select(x * beta > threshold, grad, grad * logistic(x * beta));
}

Value elu(Value x, Value alpha, Value scale, Value input_scale) {
  return scale * select(x <= 0, alpha * expm1(x * input_scale), x);
}

Value elu_backward(Value grad, Value alpha, Value scale, Value input_scale, bool is_result, Value x) {
  const Value slope = input_scale * (is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale));
  return grad * select(x <= 0, slope, scale);
}

Value shrink_backward(Value grad, Value x, Value bound) { return select(abs(x) <= bound, 0, grad); }

Value log_softmax(Value x, int64_t dim) {
  const Value shifted = x - spread(amax(x, {dim}), x.shape(), {dim});
  return shifted - spread(log(sum(exp(shifted), {dim})), x.shape(), {dim});
}

template <Value (*Normalize)(Value, int64_t)>
Value normalized(Tensor x, int64_t dim, Ignored /*half_to_float*/) {
  expect_float(x);
  return Normalize(at_least_1d(x.wide()), wrap_dim(dim, x.rank()));
}

Value softmax_backward(Value grad, Value output, int64_t dim, Ignored /*input_dtype*/) {
  const Dims dims = wrap_dims({dim}, grad.rank());
  return output * (grad - spread(sum(grad * output, dims), grad.shape(), dims));
}

Value log_softmax_backward(Value grad, Value output, int64_t dim, Ignored /*input_dtype*/) {
  const Dims dims = wrap_dims({dim}, grad.rank());
  return grad - exp(output) * spread(sum(grad, dims), grad.shape(), dims);
}

const Family kFamily{[] {
  pointwise("relu", [](Value x) { return maximum(x, 0); });
  pointwise("threshold", [](Value x, Value bound, Value value) { return select(x <= bound, value, x); });
  pointwise("threshold_backward", [](Value grad, Value x, Value bound) { return select(x <= bound, 0, grad); });
  pointwise("leaky_relu", [](Value x, Value slope) { return select(x > 0, x, x * slope); });
  pointwise("leaky_relu_backward",
            [](Value grad, Value x, Value slope, bool /*is_result*/) { return select(x > 0, grad, grad * slope); });
  pointwise("hardtanh", [](Value x, Value low, Value high) { return clamp(x, low, high); });
  pointwise("hardtanh_backward",
            [](Value grad, Value x, Value low, Value high) { return select((x <= low) | (x >= high), 0, grad); });
  pointwise("hardshrink_backward softshrink_backward", shrink_backward);
  pointwise("sigmoid", logistic);
  pointwise("sigmoid_backward", [](Value grad, Value y) { return grad * conjugate((1 - y) * y); });
  pointwise("tanh_backward", [](Value grad, Value y) { return grad * conjugate(1 - y * y); });
  pointwise("silu", [](Value x) { return x * logistic(x); });
  pointwise("silu_backward", [](Value grad, Value x) { return grad * logistic(x) * (1 + x * (1 - logistic(x))); });
  pointwise("gelu", gelu);
  pointwise("gelu_backward", gelu_backward);
  pointwise("softplus", softplus);
  pointwise("softplus_backward", softplus_backward);
  pointwise("elu", elu);
  pointwise("elu_backward", elu_backward);

  op("_softmax", normalized<softmax>);
  op("_log_softmax", normalized<log_softmax>);
  op("_softmax_backward_data", softmax_backward);
  op("_log_softmax_backward_data", log_softmax_backward);
}};

}  // namespace
}  // namespace torchtpu::lower
