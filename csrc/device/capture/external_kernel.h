// Kernels that were written outside this core, as StableHLO text.
#pragma once

#include "device/capture/tensor_function.h"

namespace torchtpu::device {

struct ExternalKernel {
  // `text` is as ir::kernel takes it. If `portable` is set, `text` is for a TPU alone, and other plugins run that.
  ExternalKernel(const std::string& name, const std::string& text, std::vector<ir::Type> inputs,
                 std::vector<ir::Type> outputs, const TensorFunction& portable);

  // Each of the `donors` donates its buffer to the first free result of its type.
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& tensors, const std::vector<size_t>& donors) const;

 private:
  const char* name_;
  std::vector<ir::Type> inputs_;
  std::vector<ir::Type> outputs_;
  ir::FunctionPtr function_;
};

// Lets lowerings call kernels that are written in Python. `build` takes a kernel's name, its constants and its
// operands, and is traced.
using KernelBuilder = std::function<std::vector<at::Tensor>(const std::string&, const std::vector<double>&,
                                                            const std::vector<at::Tensor>&)>;
void set_kernel_builder(KernelBuilder build);

}  // namespace torchtpu::device
