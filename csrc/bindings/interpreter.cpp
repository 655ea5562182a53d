#include <algorithm>

#include "bindings/python.h"
#include "device/scope.h"

namespace py = pybind11;

namespace torchtpu::bindings {

void install_interpreter(std::vector<std::string> internals, std::vector<std::string> libraries) {
  // TORCH_WARN reaches Python's warning filters from only some of the ways in which an op can be called.
  device::interpreter().warn = [](const std::string& message) {
    const py::gil_scoped_acquire gil;
    if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) != 0) throw py::error_already_set();
  };
  device::interpreter().find_line = [internals = std::move(internals), libraries = std::move(libraries)] {
    const py::gil_scoped_acquire gil;
    std::string best;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
      const auto encoded = py::reinterpret_steal<py::bytes>(
          PyUnicode_AsEncodedString(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename, "utf-8", "replace"));
      const auto file = static_cast<std::string_view>(encoded);
      const auto holds = [&](const std::string& folder) { return file.starts_with(folder); };
      if (std::ranges::none_of(internals, holds)) {
        const bool is_users = std::ranges::none_of(libraries, holds);
        if (is_users || best.empty()) best = std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(raw));
        if (is_users) break;
      }
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return best.empty() ? "a line of the backward pass" : best;
  };
}

}  // namespace torchtpu::bindings
