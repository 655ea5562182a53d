// The composites of the recurrent ops and of RMS normalization.
#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_thnn_differentiable_gru_cell_backward_native.h>
#include <ATen/ops/_thnn_differentiable_lstm_cell_backward_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "device/aten/transforms.h"

namespace torchtpu::device {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::KernelFunction;
using MaybeTensor = const std::optional<Tensor>&;

Tensor biased(const Tensor& x, MaybeTensor bias) { return bias && bias->defined() ? x.add(*bias) : x; }

// The last result of each cell is its workspace, as _decompositions/recurrent.py lays it out.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& c,
                                             MaybeTensor input_bias, MaybeTensor hidden_bias) {
  const Tensor all = biased(from_input, input_bias).add(biased(from_hidden, hidden_bias));
  const std::vector<Tensor> gates = all.chunk(4, -1);
  const Tensor next = gates[1].sigmoid().mul(c).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next, all};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& h,
                                    MaybeTensor input_bias, MaybeTensor hidden_bias) {
  const std::vector<Tensor> given = biased(from_input, input_bias).chunk(3, -1);
  const std::vector<Tensor> kept = biased(from_hidden, hidden_bias).chunk(3, -1);
  const Tensor reset = given[0].add(kept[0]).sigmoid();
  const Tensor update = given[1].add(kept[1]).sigmoid();
  const Tensor candidate = given[2].add(reset.mul(kept[2])).tanh();
  return {candidate.add(update.mul(h.sub(candidate))), at::cat({at::cat(given, -1), at::cat(kept, -1), h}, -1)};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(MaybeTensor h_grad, MaybeTensor c_grad, const Tensor& c,
                                                      const Tensor& next, const Tensor& gates, bool has_bias) {
  const auto grads = at::native::_thnn_differentiable_lstm_cell_backward(h_grad, c_grad, gates, at::zeros_like(gates),
                                                                         {}, {}, c, next);
  return {std::get<0>(grads), std::get<2>(grads), has_bias ? std::get<0>(grads).sum(0) : Tensor()};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad, const Tensor& workspace,
                                                                     bool has_bias) {
  const std::vector<Tensor> parts = workspace.split_symint(3 * grad.sym_size(-1), -1);
  auto grads = at::native::_thnn_differentiable_gru_cell_backward(grad, parts[0], parts[1], parts[2], {}, {});
  if (has_bias) {
    std::get<3>(grads) = std::get<0>(grads).sum(0);
    std::get<4>(grads) = std::get<1>(grads).sum(0);
  }
  return grads;
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& x, at::IntArrayRef shape,
                                             const Tensor& scale, MaybeTensor weight, std::array<bool, 2> wanted) {
  std::vector<int64_t> dims(shape.size());
  std::iota(dims.begin(), dims.end(), x.dim() - std::ssize(shape));
  const bool has_weight = weight && weight->defined();
  const Tensor outer = grad.to(at::toOpMathType(x.scalar_type()));
  const Tensor inner = has_weight ? outer.mul(weight->conj()) : outer;
  const Tensor standard = x.mul(scale).conj();
  const Tensor input_grad = inner.sub(standard.mul(inner.mul(standard).mean(dims, /*keepdim=*/true))).mul(scale.conj());
  return {wanted[0] ? input_grad.to(x.scalar_type()) : Tensor(),
          wanted[1] && has_weight ? outer.mul(standard).sum_to_size(shape).to(weight->scalar_type()) : Tensor()};
}

template <DispatchKey Key>
void run_kernel_of(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(Key, *stack);
}

const bool kRegistered = [] {
  const auto composite =
      KernelFunction::makeFromBoxedFunction<&run_kernel_of<DispatchKey::CompositeImplicitAutograd>>();
  register_composite("_thnn_fused_lstm_cell", KernelFunction::makeFromUnboxedFunction(TORCH_FN(lstm_cell)));
  register_composite("_thnn_fused_gru_cell", KernelFunction::makeFromUnboxedFunction(TORCH_FN(gru_cell)));
  register_composite("_thnn_fused_lstm_cell_backward_impl",
                     KernelFunction::makeFromUnboxedFunction(TORCH_FN(lstm_cell_backward)));
  register_composite("_thnn_fused_gru_cell_backward",
                     KernelFunction::makeFromUnboxedFunction(TORCH_FN(gru_cell_backward)));
  register_composite("_fused_rms_norm", composite);
  register_composite("_fused_rms_norm_backward", KernelFunction::makeFromUnboxedFunction(TORCH_FN(rms_norm_backward)));

  // These are other ops already, but vmap does not know it.
  for (const char* name : {"lstm_cell", "gru_cell", "_thnn_fused_lstm_cell_backward"})
    register_composite_for_vmap(name, composite);
  for (const char* name : {"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input"})
    register_composite_for_vmap(name,
                                KernelFunction::makeFromBoxedFunction<&run_kernel_of<DispatchKey::PrivateUse1>>());
  return true;
}();

}  // namespace
}  // namespace torchtpu::device
