// Convolutions of any rank, plain, grouped and transposed, and their gradients. PyTorch has checked the shapes.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

// A plain convolution, with the three products that it and its gradients are made of.
struct Conv {
  Conv(int64_t rank, const Dims& strides, const Dims& padding, const Dims& dilations, int64_t groups)
      : spatial(range(2, rank)),
        strides(per_dimension(strides, rank - 2)),
        padding(per_dimension(padding, rank - 2)),
        dilations(per_dimension(dilations, rank - 2)),
        groups(groups) {}

  Value output(Value x, Value weight) const {
    return run(x, weight, {plain(), plain(), plain(), strides, ones(), dilations, padding, padding, groups});
  }

  Value input_grad(Value grad, Value weight, const Dims& input_shape) const {
    const Dims window = take(weight.shape(), spatial);
    Convolution how{plain(), swapped(), plain(), ones(), strides, dilations, {}, {}, groups};
    for (size_t i = 0; i < spatial.size(); ++i) {
      how.low.push_back(dilations[i] * (window[i] - 1) - padding[i]);
      how.high.push_back(input_shape[i + 2] + padding[i] - (grad.size(spatial[i]) - 1) * strides[i] - 1);
    }
    if (groups > 1) {
      const Value split = reshape(weight, join({groups, weight.size(0) / groups, weight.size(1)}, window));
      weight = reshape(move_dim(split, 0, 1), join({split.size(1), groups * weight.size(1)}, window));
    }
    return run(grad, reverse(weight, spatial), how);
  }

  Value weight_grad(Value grad, Value x, const Dims& weight_shape) const {
    Convolution how{swapped(), swapped(), swapped(), dilations, ones(), strides, padding, {}, 1, groups};
    for (size_t i = 0; i < spatial.size(); ++i) {
      const int64_t reach = (grad.size(spatial[i]) - 1) * strides[i] + (weight_shape[i + 2] - 1) * dilations[i] + 1;
      how.high.push_back(reach - x.size(spatial[i]) - padding[i]);
    }
    return run(x, grad, how);
  }

  Dims transposed_shape(Tensor x, Tensor weight, const Dims& output_padding) const {
    const Dims extra = per_dimension(output_padding, std::ssize(spatial));
    Dims shape{x.size(0), weight.size(1) * groups};
    for (size_t i = 0; i < spatial.size(); ++i) {
      TORCH_CHECK(extra[i] < std::max(strides[i], dilations[i]),
                  "expected output padding below the stride or the dilation, got ", output_padding);
      shape.push_back((x.size(spatial[i]) - 1) * strides[i] - 2 * padding[i] +
                      dilations[i] * (weight.size(spatial[i]) - 1) + extra[i] + 1);
      TORCH_CHECK(shape.back() > 0, "expected an output with elements, got shape ", shape);
    }
    return shape;
  }

  Dims plain() const { return join({0, 1}, spatial); }
  Dims swapped() const { return join({1, 0}, spatial); }
  Dims ones() const { return Dims(spatial.size(), 1); }

  static Value run(Value x, Value kernel, const Convolution& how) {
    return ir::convolution(x, kernel, how, wide_type(x.dtype()), precision_for(x.dtype()));
  }

  Dims spatial, strides, padding, dilations;
  int64_t groups;
};

// Channels-last if either operand is.
Output in_format(Value result, Tensor x, Tensor weight) {
  const TensorMeta& model = x.meta().is_channels_last() ? x.meta() : weight.meta();
  return {result.to(x.dtype()), model.same_format(result.shape())};
}

Output convolve(Tensor x, Tensor weight, Tensor bias, const Dims& strides, const Dims& padding, const Dims& dilations,
                bool transposed, const Dims& output_padding, int64_t groups) {
  expect_same_dtype(x, weight);
  expect_same_dtype(x, bias);
  TORCH_CHECK_NOT_IMPLEMENTED(x.dtype() != DType::Bool, "expected numbers, got Bool");
  const Conv conv(x.rank(), strides, padding, dilations, groups);
  Value result = transposed
                     ? conv.input_grad(x.value(), weight.value(), conv.transposed_shape(x, weight, output_padding))
                     : conv.output(x.value(), weight.value());
  if (bias.defined()) result = result + broadcast(bias.wide(), result.shape(), {1});
  return in_format(result, x, weight);
}

Outputs convolve_backward(Tensor output_grad, Tensor x, Tensor weight, const Dims& strides, const Dims& padding,
                          const Dims& dilations, bool transposed, Ignored /*output_padding*/, int64_t groups,
                          const Dims& wanted) {
  const Conv conv(x.rank(), strides, padding, dilations, groups);
  const Value grad = output_grad.as(x.dtype());
  Outputs grads(3);
  if (wanted[0]) {
    // Output padding below the dilation can leave a window more than the input had.
    const Value wide =
        transposed ? conv.output(grad, weight.value()) : conv.input_grad(grad, weight.value(), x.shape());
    grads[0] = in_format(slice(wide, Dims(x.rank(), 0), x.shape()), x, weight);
  }
  if (wanted[1]) {
    grads[1] = in_format(transposed ? conv.weight_grad(x.value(), grad, weight.shape())
                                    : conv.weight_grad(grad, x.value(), weight.shape()),
                         x, weight);
  }
  if (wanted[2]) grads[2] = sum(output_grad.wide(), complement(x.rank(), {1})).to(x.dtype());
  return grads;
}

const Family kFamily{[] {
  op("convolution_overrideable", convolve);
  op("convolution_backward_overrideable", convolve_backward);
}};

}  // namespace
}  // namespace torchtpu::lower
