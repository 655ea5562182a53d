// Loss functions and their gradients.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

enum class Reduction : uint8_t { None, Mean, Sum };

Value reduced(Value losses, Reduction reduction) {
  if (reduction == Reduction::None) return losses;
  return reduction == Reduction::Mean ? mean(losses, all_dims(losses)) : sum(losses, all_dims(losses));
}

Value unreduced(Value grad, Reduction reduction) {
  return reduction == Reduction::Mean ? grad / size(grad.numel(), grad.dtype()) : grad;
}

// A comparison picks each target's class, because that fuses with the softmax before it and a gather does not.
struct Targets {
  Targets(Tensor x, Tensor target, Tensor class_weights, int64_t ignored) : classes{x.rank() > 1 ? 1 : 0} {
    expect_float(x);
    expect_same_dtype(x, class_weights);
    expect_shape(class_weights, take(x.shape(), classes), "weight");
    TORCH_CHECK(target.dtype() == DType::Long || target.dtype() == DType::Byte, "expected int64 or uint8 targets, got ",
                target.dtype());
    const Dims shape = take(x.shape(), complement(x.rank(), classes));
    if (x.rank() > 1) expect_shape(target, shape, "target");
    labels = reshape(target.as(DType::Long), shape);
    counted = labels != ignored;
    labels = select(counted, labels, 0);
    const Value places = positions(x.shape(), classes[0]);
    is_target = (places == spread(labels.to(places.dtype()), x.shape(), classes)) & spread(counted, x.shape(), classes);
    weights = counted.to(wide_type(x.dtype()));
    if (class_weights.defined()) weights = select(counted, take_rows(class_weights.wide(), 0, labels), 0);
  }

  Dims classes;
  Value labels, counted, is_target, weights;
};

Outputs nll_loss(Tensor x, Tensor target, Tensor weight, Reduction reduction, int64_t ignored) {
  const Targets targets(x, target, weight, ignored);
  checked_index(targets.labels, x.size(targets.classes[0]));
  const Value losses = sum(select(targets.is_target, -x.wide(), 0), targets.classes) * targets.weights;
  if (reduction == Reduction::None && x.rank() > 1) return {losses.to(x.dtype()), constant(x.dtype(), 0)};
  const Value total = sum(losses, all_dims(losses));
  const Value total_weight = sum(targets.weights, all_dims(losses));
  return {(reduction == Reduction::Mean ? total / total_weight : total).to(x.dtype()), total_weight.to(x.dtype())};
}

Value nll_loss_backward(Value grad, Tensor x, Tensor target, Tensor weight, Reduction reduction, int64_t ignored,
                        Value total_weight) {
  const Targets targets(x, target, weight, ignored);
  const Value scale = -(reduction == Reduction::Mean ? grad / total_weight : grad) * targets.weights;
  return select(targets.is_target, spread(scale, x.shape(), targets.classes), 0).to(x.dtype());
}

Value binary_cross_entropy(Tensor x, Tensor target, Tensor weight, Reduction reduction) {
  expect_float(x);
  expect_same_dtype(x, target);
  const Value p = x.wide();
  const Value y = reshape(target.wide(), x.shape());
  check_all((p >= 0) & (p <= 1), "all elements of input should be between 0 and 1");
  check_all((y >= 0) & (y <= 1), "all elements of target should be between 0 and 1");
  const Value losses = (y - 1) * maximum(log1p(-p), -100) - y * maximum(log(p), -100);
  return reduced(weight.defined() ? losses * weight.as(p.dtype()) : losses, reduction).to(x.dtype());
}

const Family kFamily{[] {
  op("nll_loss_forward nll_loss2d_forward", nll_loss);
  op("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
  op("binary_cross_entropy", binary_cross_entropy);
  op("mse_loss", [](Value x, Value y, Reduction reduction) {
    TORCH_CHECK_NOT_IMPLEMENTED(is_float(x.dtype()), "expected floating-point tensors, got ", x.dtype());
    return reduced((x - y) * (x - y), reduction);
  });
  op("mse_loss_backward", [](Value grad, Tensor x, Value y, Reduction reduction) {
    return unreduced(2 * (x.promoted() - y) * grad, reduction).to(x.dtype());
  });
}};

}  // namespace
}  // namespace torchtpu::lower
