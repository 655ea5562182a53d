// The module torchtpu._C.
#include <ATen/DeviceAccelerator.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

#include "bindings/python.h"
#include "device/aten/autograd_threads.h"
#include "device/capture/capture.h"
#include "device/dispatch/fallback.h"
#include "device/dispatch/registration.h"
#include "device/runtime/generator.h"
#include "device/runtime/guard.h"
#include "device/runtime/precision.h"
#include "device/runtime/scope.h"
#include "device/storage/memo.h"
#include "engine/backends/opening.h"
#include "engine/backends/platform.h"
#include "engine/backends/portability.h"
#include "engine/base/settings.h"
#include "engine/base/sync_debug.h"
#include "engine/engine.h"

namespace torchtpu::bindings {
namespace {

using engine::counters;
using torch::wrap_pybind_function;
using torch::wrap_pybind_function_no_gil;

template <class Visit>
void for_each_queue(const Visit& visit) {
  if (!engine::has_started() || pjrt::in_forked_child()) return;
  engine::for_each_queue(visit);
}

// Gives whether a compile goes on in the background.
bool drain() {
  for_each_queue([](engine::Queue& queue) { queue.drain(); });
  return engine::has_started() && !pjrt::in_forked_child() && engine::live_backend().join_compiles();
}

// Nobody can read what is still in flight, so it gets little time, and a compile in the background none. If either
// goes on, the process must end without the plugin's static destructors, which would free what it still uses.
void leave(double seconds) {
  if (pjrt::in_forked_child()) return;
  std::packaged_task<bool()> task(drain);
  std::future<bool> is_busy = task.get_future();
  std::thread(std::move(task)).detach();
  if (is_busy.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready && !is_busy.get()) return;
  const auto quit = [](int status, void* /*nothing*/) {
    std::fflush(nullptr);
    std::_Exit(status);
  };
  on_exit(quit, nullptr);
}

// The counts must not depend on how far the compiler has got.
void wait_until_launched() {
  const py::gil_scoped_release unlocked;
  for_each_queue([](engine::Queue& queue) { queue.wait_until_launched(); });
}

py::dict stats() {
  using namespace pybind11::literals;
  wait_until_launched();
  return py::dict("compiles"_a = counters.compiles.load(),
                  "compile_seconds"_a = static_cast<double>(counters.compile_nanoseconds) * 1e-9,
                  "cache_hits"_a = counters.cache_hits.load(), "loads"_a = counters.loads.load(),
                  "borrows"_a = counters.borrows.load(), "launches"_a = counters.launches.load(),
                  "host_reads"_a = counters.host_reads.load(), "fallbacks"_a = device::fallback_counts());
}

void reset_stats() {
  wait_until_launched();
  counters.compiles = counters.compile_nanoseconds = counters.cache_hits = counters.loads = 0;
  counters.borrows = counters.launches = counters.host_reads = 0;
  device::reset_fallback_counts();
}

void bind_platform(py::module_& m) {
  py::class_<engine::Platform>(m, "Platform")
      .def(py::init<std::string, pjrt::Options, std::optional<int>, std::string, bool>());
  m.def("set_platform_chooser", engine::set_platform_chooser);
  m.def("set_platform_opener", engine::set_platform_opener);
  m.def("start", wrap_pybind_function_no_gil(engine::open_platform));
  m.def("register_lowerings", wrap_pybind_function([] {
          torch::utils::register_fork_handler_for_device_init(c10::kPrivateUse1);
          device::register_lowerings();
        }));

  m.def("install_interpreter", install_interpreter);
  m.def("in_forked_child", pjrt::in_forked_child);
  m.def("device_count", engine::device_count);
  m.def("current_device", device::current_device);
  m.def("current_stream", wrap_pybind_function(at::accelerator::getCurrentStream));
  m.def("prepare_backward", wrap_pybind_function(device::prepare_backward));
  m.def("platform_name", wrap_pybind_function([] { return engine::client().platform_name(); }));
  m.def("why_not_portable", wrap_pybind_function_no_gil([] { return engine::why_not_portable(); }));
  m.def("api_versions",
        wrap_pybind_function([] { return std::pair(PJRT_API_MINOR, engine::client().api().minor_version()); }));
  m.def("capacity", wrap_pybind_function(engine::device_capacity));
  m.def("device_kind", wrap_pybind_function([](c10::DeviceIndex index) {
          engine::check_device(index);
          return engine::client().device_kind(engine::client().devices()[index]);
        }));
  m.def("default_generator", [](c10::DeviceIndex index) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(device::default_generator(index)));
  });
}

void bind_execution(py::module_& m) {
  m.def("mode", [] { return static_cast<int>(engine::mode.load()); });
  m.def("set_mode", [](int mode) { engine::mode = static_cast<engine::Mode>(mode); });
  m.def("precision", []() -> std::optional<int> {
    const std::optional<ir::Precision> chosen = device::precision_override;
    return chosen ? std::optional(static_cast<int>(*chosen)) : std::nullopt;
  });
  m.def("set_precision", [](std::optional<int> chosen) {
    device::precision_override = chosen ? std::optional(static_cast<ir::Precision>(*chosen)) : std::nullopt;
  });
  m.def("exchange_targets_tpu", [](int target) { return engine::targets_tpu.exchange(target); });
  m.def("targets_tpu", [] { return engine::targets_tpu.load(); });
  m.def("precision_in_force", [] { return static_cast<int>(device::current_precisions().matmul); });
  m.def("set_convolutions_follow_cudnn", [](bool follow) { device::convolutions_follow_cudnn = follow; });
  m.def("sync_debug_mode", [] { return static_cast<int>(engine::sync_debug_mode.load()); });
  m.def("set_sync_debug_mode", [](int mode) { engine::sync_debug_mode = static_cast<engine::SyncDebugMode>(mode); });
  m.def("set_fallback_is_error", [](bool is_error) { device::fallback_is_error = is_error; });
  m.def("set_checks_memos", [](bool checks) { device::checks_memos = checks; });
  m.def("take_memo_collisions", device::take_collisions);
  m.def("begin_step", wrap_pybind_function_no_gil([](bool first) {
          if (!device::Capture::current()) for_each_queue([&](engine::Queue& queue) { queue.begin_step(first); });
        }));
  m.def("end_step", wrap_pybind_function_no_gil([] {
          if (device::Capture* capture = device::Capture::current()) return capture->note_step();
          ++counters.steps;
          for_each_queue([line = device::user_line()](engine::Queue& queue) { queue.end_step(line); });
        }));
  m.def("steps", [] { return counters.steps.load(); });
  m.def("flush", wrap_pybind_function_no_gil(
                     [] { for_each_queue([](engine::Queue& queue) { queue.flush("a change of mode"); }); }));
  m.def("flush_if_due", wrap_pybind_function_no_gil([] {
          for_each_queue([](engine::Queue& queue) { queue.begin_op(engine::Phase::Other); });
          device::report_notices();
        }));
  m.def("drain", wrap_pybind_function_no_gil([] {
          drain();
          device::report_notices();
        }));
  m.def("leave", wrap_pybind_function_no_gil([](double seconds) {
          leave(seconds);
          device::report_notices(/*with_failures=*/false);
        }));
  m.def("stats", stats);
  m.def("reset_stats", reset_stats);
}

}  // namespace

void drain_devices() {
  for_each_queue([](engine::Queue& queue) {
    queue.flush("a rehearsal");
    queue.finish_collectives();
  });
  drain();
}

}  // namespace torchtpu::bindings

PYBIND11_MODULE(_C, m) {
  torchtpu::bindings::bind_platform(m);
  torchtpu::bindings::bind_execution(m);
  torchtpu::bindings::bind_compilation(m);
  torchtpu::bindings::bind_decompositions(m);
  torchtpu::bindings::bind_distributed(m);
  torchtpu::bindings::bind_errors(m);
  torchtpu::bindings::bind_graphs(m);
  torchtpu::bindings::bind_inspection(m);
  torchtpu::bindings::bind_kernels(m);
  torchtpu::bindings::bind_optimizers(m);
  torchtpu::bindings::bind_translation(m);
}
