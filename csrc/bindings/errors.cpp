// What Python needs of late errors: for the exit, for checkpoints, for backward passes and for iteration.
#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdio>
#include <cstdlib>

#include "bindings/python.h"
#include "device/runtime/scope.h"
#include "device/storage/validity.h"
#include "engine/backends/platform.h"
#include "engine/engine.h"

namespace torchtpu::bindings {
namespace {

bool owns_devices() { return engine::has_started() && !pjrt::in_forked_child(); }

void finish_checks(bool waits) {
  if (!owns_devices()) return;
  engine::for_each_queue([&](engine::Queue& queue) {
    if (queue.launch_checks() && waits) queue.drain();
  });
}

// Python has fixed its exit status before it calls its exit handlers, so only the C library's can change that.
void fail_at_exit() {
  const auto quit = [](int status, void* /*nothing*/) {
    if (status != 0 || pjrt::in_forked_child()) return;
    std::fflush(nullptr);
    std::_Exit(1);
  };
  on_exit(quit, nullptr);
}

}  // namespace

void bind_errors(py::module_& module) {
  using torch::wrap_pybind_function_no_gil;
  module.def("finish_checks", wrap_pybind_function_no_gil(finish_checks));
  module.def("take_unseen_errors", [] { return owns_devices() ? engine::take_unseen() : ""; });
  module.def("fail_at_exit", fail_at_exit);
  module.def("raise_failed_assertions", wrap_pybind_function_no_gil([] {
               if (owns_devices()) device::run_as_wait(engine::raise_unseen_assertions);
             }));
  module.def("expect_valid", wrap_pybind_function_no_gil(device::expect_valid));
  module.def("make_depend", wrap_pybind_function_no_gil(device::make_depend));
  module.def("set_iteration_test",
             [](std::function<bool()> test) { device::interpreter().is_iterating = std::move(test); });
}

}  // namespace torchtpu::bindings
