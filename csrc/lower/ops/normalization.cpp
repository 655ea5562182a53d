// Layer, RMS, group and batch normalization, and their gradients.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

Value standardize(Value x, Value center, Value scale, const Dims& dims) {
  return (x - spread(center, x.shape(), dims)) * spread(scale, x.shape(), dims);
}

// The gradient through `standardize` and the moments that it was given.
Value standardize_backward(Value grad, Value standard, Value scale, const Dims& dims) {
  const auto average = [&](Value x) { return spread(mean(x, dims), x.shape(), dims); };
  return (grad - average(grad) - standard * average(grad * standard)) * spread(scale, grad.shape(), dims);
}

// Applies a weight and a bias that are shared along `shared`.
Value affine(Value x, Tensor weight, Tensor bias, const Dims& shared) {
  if (weight.defined()) x = x * spread(weight.as(x.dtype()), x.shape(), shared);
  return bias.defined() ? x + spread(bias.as(x.dtype()), x.shape(), shared) : x;
}

// Parameters have the input's dtype, or float32 beside a narrow input. Statistics follow them, as on the CPU.
DType parameter_type(Tensor x, const Tensors& parameters) {
  expect_float(x);
  Tensor first;
  for (const Tensor& parameter : parameters) {
    expect_same_dtype(first, parameter);
    if (parameter.defined()) first = parameter;
  }
  if (!first.defined() || first.dtype() != wide_type(x.dtype())) expect_same_dtype(x, first);
  return first.defined() ? first.dtype() : x.dtype();
}

Value if_wanted(int64_t wanted, Value value, DType dtype) { return wanted ? value.to(dtype) : Value(); }

Dims trailing_dims(Tensor x, const Dims& shape, const Tensors& parameters) {
  const int64_t first = x.rank() - std::ssize(shape);
  TORCH_CHECK(!shape.empty() && first >= 0 && take(x.shape(), range(first, x.rank())) == shape,
              "expected an input whose last dimensions are ", shape, ", got ", x.shape());
  for (const Tensor& parameter : parameters) expect_shape(parameter, shape, "weight and bias");
  return range(first, x.rank());
}

Outputs layer_norm(Tensor x, const Dims& shape, Tensor weight, Tensor bias, double epsilon) {
  const Dims dims = trailing_dims(x, shape, {weight, bias});
  const DType dtype = parameter_type(x, {weight, bias});
  const auto [center, variance] = moments(x.wide(), dims, x.dtype());
  const Value scale = rsqrt(variance + epsilon);
  return {affine(standardize(x.wide(), center, scale, dims), weight, bias, range(dims[0])).to(x.dtype()),
          keep_dims(product(shape) == 0 ? full(center.type(), 0) : center, x.shape(), dims).to(dtype),
          keep_dims(scale, x.shape(), dims).to(dtype)};
}

Outputs layer_norm_backward(Value grad, Tensor x, const Dims& shape, Value center, Value scale, Tensor weight,
                            Tensor bias, const Dims& wanted) {
  const Dims dims = trailing_dims(x, shape, {weight, bias});
  const Dims rows = range(dims[0]);
  const DType dtype = parameter_type(x, {weight, bias});
  const Value standard = standardize(x.wide(), center, scale, dims);
  return {if_wanted(wanted[0], standardize_backward(affine(grad, weight, {}, rows), standard, scale, dims), x.dtype()),
          if_wanted(wanted[1], sum(grad * standard, rows), dtype), if_wanted(wanted[2], sum(grad, rows), dtype)};
}

// PyTorch has checked `shape`, and passes a symbolic size in it as rubbish. Only its length can be trusted.
Dims rms_dims(Tensor x, const Dims& shape, Tensor weight) {
  const int64_t first = x.rank() - std::ssize(shape);
  return trailing_dims(x, first < 0 ? shape : take(x.shape(), range(first, x.rank())), {weight});
}

Outputs rms_norm(Tensor x, const Dims& shape, Tensor weight, std::optional<double> epsilon) {
  const Dims dims = rms_dims(x, shape, weight);
  TORCH_CHECK_NOT_IMPLEMENTED(is_inexact(x.dtype()), "expected a floating-point or complex tensor, got ", x.dtype());
  const Value wide = x.wide();
  const double tiny = c10::toRealValueType(x.dtype()) == DType::Double ? std::numeric_limits<double>::epsilon()
                                                                       : std::numeric_limits<float>::epsilon();
  const Value scale = rsqrt(mean(wide * wide, dims) + epsilon.value_or(tiny));
  const Value result = affine(wide * spread(scale, x.shape(), dims), weight, {}, range(dims[0]));
  return {{result.to(x.dtype()), x.meta().same_format(x.shape())}, keep_dims(scale, x.shape(), dims)};
}

Outputs rms_norm_backward(Value grad, Tensor x, const Dims& shape, Value scale, Tensor weight, const Dims& wanted) {
  const Dims dims = rms_dims(x, shape, weight);
  const Dims rows = range(dims[0]);
  const Value factor = conjugate(spread(scale, x.shape(), dims));
  const Value standard = conjugate(x.wide()) * factor;
  const Value inner = conjugate(affine(conjugate(grad), weight, {}, rows));
  const Value input_grad = (inner - standard * spread(mean(inner * standard, dims), x.shape(), dims)) * factor;
  return {if_wanted(wanted[0], input_grad, x.dtype()),
          weight.defined() ? if_wanted(wanted[1], sum(grad * standard, rows), weight.dtype()) : Value()};
}

// The shape of `x` with its channels split into (group, channel in the group).
Dims grouped_shape(Tensor x, int64_t groups) {
  TORCH_CHECK(x.rank() >= 2 && groups > 0 && x.size(1) % groups == 0, "expected channels that divide into ", groups,
              " groups, got shape ", x.shape());
  return join({x.size(0), groups, x.size(1) / groups}, take(x.shape(), range(2, x.rank())));
}

Outputs group_norm(Tensor x, Tensor weight, Tensor bias, Ignored, Ignored, Ignored, int64_t groups, double epsilon) {
  const Value grouped = reshape(x.wide(), grouped_shape(x, groups));
  for (const Tensor& parameter : {weight, bias}) expect_shape(parameter, {x.size(1)}, "weight and bias");
  const DType dtype = parameter_type(x, {weight, bias});
  const Dims dims = range(2, grouped.rank());
  const auto [center, variance] = moments(grouped, dims, x.dtype());
  const Value scale = rsqrt(variance + epsilon);
  const Value standard = reshape(standardize(grouped, center, scale, dims), x.shape());
  return {{affine(standard, weight, bias, complement(x.rank(), {1})).to(x.dtype()), x.meta().same_format(x.shape())},
          center.to(dtype),
          scale.to(dtype)};
}

Outputs group_norm_backward(Value grad, Tensor x, Value center, Value scale, Tensor weight, Ignored, Ignored, Ignored,
                            int64_t groups, const Dims& wanted) {
  const Dims shape = grouped_shape(x, groups);
  const Dims dims = range(2, std::ssize(shape));
  const Dims shared = complement(x.rank(), {1});
  const DType dtype = parameter_type(x, {weight});
  const Value standard = standardize(reshape(x.wide(), shape), center, scale, dims);
  const Value input_grad =
      standardize_backward(reshape(affine(grad, weight, {}, shared), shape), standard, scale, dims);
  return {{if_wanted(wanted[0], reshape(input_grad, x.shape()), x.dtype()), x.meta().same_format(x.shape())},
          if_wanted(wanted[1], sum(grad * reshape(standard, x.shape()), shared), dtype),
          if_wanted(wanted[2], sum(grad, shared), dtype)};
}

Outputs batch_norm(Tensor x, Tensor weight, Tensor bias, Tensor running_mean, Tensor running_variance, bool training,
                   Tensor momentum, double epsilon) {
  const Tensors parameters{weight, bias, running_mean, running_variance};
  const DType dtype = parameter_type(x, parameters);
  for (const Tensor& parameter : parameters) expect_shape(parameter, {x.size(1)}, "parameters and statistics");
  TORCH_CHECK_VALUE(running_mean.defined() == running_variance.defined(),
                    "expected both running statistics or neither");
  TORCH_CHECK(!training || x.numel() > 0, "expected an input with elements, got shape ", x.shape());
  const Dims dims = complement(x.rank(), {1});
  const DType wide = wide_type(x.dtype());

  const auto [center, variance] =
      training ? moments(x.wide(), dims, x.dtype()) : Moments{running_mean.as(wide), running_variance.as(wide)};
  if (training && running_mean.defined()) {
    const Value rate = momentum.as(wide);
    const Value n = count(x.shape(), dims, wide);
    running_mean.assign(rate * center + (1 - rate) * running_mean.as(wide));
    running_variance.assign(rate * variance * (n / (n - 1)) + (1 - rate) * running_variance.as(wide));
  }
  const Value scale = rsqrt(variance + epsilon);
  const Value gain = weight.defined() ? scale * weight.as(wide) : scale;
  const Value result = affine(standardize(x.wide(), center, gain, dims), {}, bias, dims);
  const Value unsaved = full({dtype, {0}}, 0);
  return {{result.to(x.dtype()), x.meta().same_format(x.shape())},
          training ? center.to(dtype) : unsaved,
          training ? scale.to(dtype) : unsaved};
}

Outputs batch_norm_backward(Value grad, Tensor x, Tensor weight, Tensor running_mean, Tensor running_variance,
                            Tensor saved_mean, Tensor saved_scale, bool training, double epsilon, const Dims& wanted) {
  const DType dtype = parameter_type(x, {weight, running_mean, running_variance});
  const DType wide = grad.dtype();
  const Dims dims = complement(x.rank(), {1});
  const Value scale = training ? saved_scale.as(wide) : rsqrt(running_variance.as(wide) + epsilon);
  const Value standard = standardize(x.wide(), (training ? saved_mean : running_mean).as(wide), scale, dims);
  const Value gain = weight.defined() ? scale * weight.as(wide) : scale;
  const Value input_grad =
      training ? standardize_backward(grad, standard, gain, dims) : grad * spread(gain, x.shape(), dims);
  return {{if_wanted(wanted[0], input_grad, x.dtype()), x.meta().same_format(x.shape())},
          if_wanted(wanted[1], sum(grad * standard, dims), dtype),
          if_wanted(wanted[2], sum(grad, dims), dtype)};
}

const Family kFamily{[] {
  op("native_layer_norm", layer_norm);
  op("native_layer_norm_backward", layer_norm_backward);
  op("_fused_rms_norm.default", rms_norm);
  op("_fused_rms_norm_backward", rms_norm_backward);
  op("native_group_norm", group_norm);
  op("native_group_norm_backward", group_norm_backward);
  op("native_batch_norm _native_batch_norm_legit", batch_norm);
  op("_native_batch_norm_legit.no_stats",
     [](Tensor x, Tensor weight, Tensor bias, bool training, Tensor momentum, double epsilon) {
       return batch_norm(x, weight, bias, {}, {}, training, momentum, epsilon);
     });
  op("_batch_norm_with_update",
     [](Tensor x, Tensor weight, Tensor bias, Tensor means, Tensor variances, Tensor momentum, double epsilon) {
       Outputs outputs = batch_norm(x, weight, bias, means, variances, true, momentum, epsilon);
       outputs.emplace_back(full({DType::Byte, {0}}, 0));  // cuDNN's workspace.
       return outputs;
     });
  op("native_batch_norm_backward", batch_norm_backward);
}};

}  // namespace
}  // namespace torchtpu::lower
