// StableHLO that comes from Python: kernels from JAX, kernels for lowerings to call, and saved programs.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/python.h"
#include "device/capture/external_kernel.h"
#include "engine/engine.h"
#include "ir/kernels.h"

namespace torchtpu::bindings {
namespace {

using Described = std::vector<std::pair<at::ScalarType, std::vector<int64_t>>>;

std::vector<ir::Type> types_of(const Described& described) {
  std::vector<ir::Type> types;
  for (const auto& [dtype, shape] : described) types.push_back({dtype, {shape.begin(), shape.end()}});
  return types;
}

}  // namespace

void bind_kernels(py::module_& module) {
  using device::ExternalKernel;
  py::class_<ExternalKernel>(module, "Kernel")
      .def(py::init([](const std::string& name, const std::string& text, const Described& inputs,
                       const Described& outputs, const device::TensorFunction& portable) {
        return ExternalKernel(name, text, types_of(inputs), types_of(outputs), portable);
      }))
      .def("run", torch::wrap_pybind_function_no_gil(
                      [](const ExternalKernel& kernel, const std::vector<at::Tensor>& tensors,
                         const std::vector<size_t>& donors) { return kernel(tensors, donors); }));
  module.def("element_name", ir::element_name);
  module.def("replay",
             torch::wrap_pybind_function_no_gil([](const std::string& text, const Described& inputs, size_t results) {
               engine::live_backend().replay(text, types_of(inputs), results);
             }));
  module.def("set_kernel_builder", device::set_kernel_builder);
  module.def("set_uses_kernels", [](bool uses) { ir::uses_kernels = uses; });
}

}  // namespace torchtpu::bindings
