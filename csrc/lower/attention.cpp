// Scaled dot-product attention over (batch, head, position, feature), and its gradient.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

// The backward pass builds the weights by the same expression as the forward pass. Within one program XLA then
// computes them once; across a cut, only the inputs were kept.
struct Attention {
  Attention(Tensor query, Tensor key, Tensor value, Tensor bias, bool causal, std::optional<double> given_scale)
      : dtype(query.dtype()),
        scale(given_scale ? constant(wide_type(dtype), *given_scale) : 1 / sqrt(size(query.size(3), wide_type(dtype)))),
        q(query.value()),
        k(for_each_head(key, query.size(1))),
        v(for_each_head(value, query.size(1))) {
    Value scores = contract(q, k, 3, 3) * scale;
    const Dims shape = scores.shape();
    if (bias.defined()) scores = scores + broadcast(bias.as(scores.dtype()), shape);
    if (causal) scores = select(positions(shape, 3) <= positions(shape, 2), scores, -kInfinity);
    // A row that is masked throughout gives zeros, not NaN.
    Value peak = amax(scores, {3});
    const Value is_blank = peak == -kInfinity;
    peak = select(is_blank, 0, peak);
    const Value exponentials = exp(scores - spread(peak, shape, {3}));
    const Value total = select(is_blank, 1, sum(exponentials, {3}));
    weights = exponentials / spread(total, shape, {3});
    log_total = peak + log(total);
  }

  // Grouped-query attention shares each key and value head among several query heads.
  static Value for_each_head(Tensor x, int64_t heads) {
    if (x.size(1) == heads) return x.value();
    const Dims shape{x.size(0), x.size(1), heads / x.size(1), x.size(2), x.size(3)};
    return reshape(spread(x.value(), shape, {2}), with(x.shape(), 1, heads));
  }

  Value contract(Value a, Value b, int64_t a_dim, int64_t b_dim) const {
    return dot(a.to(dtype), b.to(dtype), {{0, 1}, {0, 1}, {a_dim}, {b_dim}}, wide_type(dtype), precision_for(dtype));
  }

  DType dtype;
  Value scale, q, k, v, weights, log_total;
};

Value dropped(Value x, Random random, double probability) {
  const Value kept = random.bernoulli(constant(DType::Float, 1 - probability), x.shape());
  return select(kept, x * (probability < 1 ? 1 / (1 - probability) : 0), 0);
}

// A result laid out like `x`, so that the transpose which usually follows gives a contiguous tensor.
Output like(Value result, Tensor x) {
  const Geometry dense{x.dtype(), x.shape(), x.geometry().dense_strides()};
  return {result.to(x.dtype()), strides_in_order(result.shape(), dense.memory_order())};
}

Outputs attend(Tensor query, Tensor key, Tensor value, Tensor bias, double dropout, bool causal,
               Ignored /*return_debug_mask*/, std::optional<double> scale) {
  const Attention attention(query, key, value, bias, causal, scale);
  Value weights = attention.weights;
  Value seed = full({DType::Long, {0}}, 0);
  Value offset = seed;
  if (dropout > 0) {
    const Random random;
    weights = dropped(weights, random, dropout);
    seed = bitcast(random.seed(), DType::Long);
    offset = bitcast(random.offset(), DType::Long);
  }
  return {like(attention.contract(weights, attention.v, 3, 2), query), attention.log_total, {}, {}, seed, offset, {}};
}

Outputs attend_backward(Tensor output_grad, Tensor query, Tensor key, Tensor value, Tensor bias, const Dims& wanted,
                        Tensor /*output*/, Tensor /*logsumexp*/, Ignored, Ignored, Ignored, Ignored, double dropout,
                        bool causal, Tensor seed, Tensor offset, std::optional<double> scale) {
  const Attention attention(query, key, value, bias, causal, scale);
  const Value grad = output_grad.value();
  Value applied = attention.weights;
  Value weights_grad = attention.contract(grad, attention.v, 3, 3);
  if (dropout > 0) {
    const Random random({bitcast(seed.value(), DType::UInt64), bitcast(offset.value(), DType::UInt64)});
    applied = dropped(applied, random, dropout);
    weights_grad = dropped(weights_grad, random, dropout);
  }
  const Dims shape = applied.shape();
  const Value scores_grad =
      attention.weights * (weights_grad - spread(sum(weights_grad * attention.weights, {3}), shape, {3}));
  const Value product_grad = scores_grad * attention.scale;

  const auto shared = [](Value heads, Tensor x) {
    if (heads.shape() == x.shape()) return like(heads, x);
    return like(sum(reshape(heads, {x.size(0), x.size(1), heads.size(1) / x.size(1), x.size(2), x.size(3)}), {2}), x);
  };
  Outputs grads{like(attention.contract(product_grad, attention.k, 3, 2), query),
                shared(attention.contract(product_grad, attention.q, 2, 2), key),
                shared(attention.contract(applied, grad, 2, 2), value), Output()};
  TORCH_CHECK(!wanted[3] || !bias.defined(), "expected a mask that needs no gradient");
  return grads;
}

const Family kFamily{[] {
  op("_scaled_dot_product_fused_attention_overrideable", attend);
  op("_scaled_dot_product_fused_attention_overrideable_backward", attend_backward);
}};

}  // namespace
}  // namespace torchtpu::lower
