#include "device/capture/external_kernel.h"

#include <algorithm>

#include "device/runtime/guard.h"
#include "device/runtime/scope.h"
#include "engine/base/names.h"
#include "engine/engine.h"
#include "ir/ops.h"
#include "lower/registry.h"

namespace torchtpu::device {
namespace {

// A region cannot hold a check, and these kernels have their indices right by construction.
ir::FunctionPtr trace_region(const TensorFunction& code, const std::vector<ir::Type>& types) {
  const ir::FunctionPtr traced = trace_function(code, current_device(), types);
  TORCH_CHECK(traced, "a kernel's portable form cannot be part of a program");
  return ir::make_function(types, [&](const ir::Values& given) {
    ir::Values inputs;
    std::ranges::copy_if(given, std::back_inserter(inputs), [](ir::Value x) { return x.numel() > 0; });
    return ir::Builder::current().call(*traced, inputs, {}, [](ir::Value, ir::Value, const ir::Check&) {});
  });
}

bool has_elements(const ir::Type& type) { return type.numel() > 0; }

}  // namespace

ExternalKernel::ExternalKernel(const std::string& name, const std::string& text, std::vector<ir::Type> inputs,
                               std::vector<ir::Type> outputs, const TensorFunction& portable)
    : name_(engine::intern(name)), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
  TORCH_INTERNAL_ASSERT(std::ranges::all_of(inputs_, has_elements) && std::ranges::all_of(outputs_, has_elements));
  const ir::FunctionPtr region = portable ? trace_region(portable, inputs_) : nullptr;
  function_ = ir::make_function(inputs_, [&](const ir::Values& in) { return ir::kernel(in, outputs_, text, region); });
}

std::vector<at::Tensor> ExternalKernel::operator()(const std::vector<at::Tensor>& tensors,
                                                   const std::vector<size_t>& donors) const {
  TORCH_INTERNAL_ASSERT(types_of(tensors) == inputs_);
  const c10::DeviceIndex device = tensors.empty() ? current_device() : tensors[0].device().index();
  const bool tracks_gradient = std::ranges::any_of(tensors, &at::Tensor::requires_grad);
  engine::ArrayList results;
  run_as_op(device, tracks_gradient, [&] {
    const engine::ArrayList inputs = arrays_of(tensors);
    results = engine::record(
        device, {.function = function_, .inputs = inputs, .site = {name_}, .touches_weights = tracks_gradient});
    engine::ArrayList free_results = results;
    for (const size_t donor : donors) {
      const auto taker = std::ranges::find(free_results, inputs[donor]->type, &engine::Array::type);
      if (taker == free_results.end()) continue;
      (*taker)->replaces(*inputs[donor]);
      free_results.erase(taker);
    }
  });
  return tensors_of(device, outputs_, results);
}

void set_kernel_builder(KernelBuilder build) {
  lower::kernel_builder() = [build = std::move(build)](const std::string& name, const std::vector<double>& numbers,
                                                       const std::vector<ir::Type>& types) {
    return trace_region(std::bind_front(build, name, numbers), types);
  };
}

}  // namespace torchtpu::device
