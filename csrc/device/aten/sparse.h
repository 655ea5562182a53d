// Gives each op on sparse tensors its kernel: one of ours, the CPU's if that suits any device, or the CPU fallback.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <map>
#include <span>

namespace torchtpu::device {

// It gives nothing if it does not handle these arguments, and the op then falls back.
using SparseKernel = std::function<std::optional<at::Tensor>(const c10::FunctionSchema&, std::span<const c10::IValue>)>;

// `ours` has them by names such as "aten::add.Tensor". Each serves all sparse layouts.
void register_sparse_kernels(const std::map<std::string, SparseKernel>& ours);

}  // namespace torchtpu::device
