// The c10d backend.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/python.h"
#include "distributed/backend.h"
#include "engine/schedule/gate.h"

namespace torchtpu::bindings {

void bind_distributed(py::module_& module) {
  module.def("make_backend", torch::wrap_pybind_function_no_gil(distributed::make_backend));
  module.def("shut_down_backends", torch::wrap_pybind_function_no_gil(distributed::shut_down_backends));
  module.def("log_shared_launches", engine::log_shared_launches);
  module.def("take_shared_launches", engine::take_shared_launches);
}

}  // namespace torchtpu::bindings
