// Caches, bundles, rehearsals, and compiles for chips that are not there.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "bindings/python.h"
#include "device/rehearsal.h"
#include "device/scope.h"
#include "engine/rehearsal.h"
#include "engine/runtime.h"

namespace torchtpu::bindings {
namespace {

using engine::Rehearsal;
using engine::Store;
using torch::wrap_pybind_function_no_gil;
using Unlocked = py::call_guard<py::gil_scoped_release>;

void bind_stores(py::module_& m) {
  py::class_<Store>(m, "Store")
      .def(py::init<std::string, std::string, bool>())
      .def(
          "has",
          [](const Store& store, const std::string& text) {
            return store.read(engine::program_name(text)).has_value();
          },
          Unlocked())
      .def(
          "write",
          [](const Store& store, const std::string& text, const pjrt::Binary& binary) {
            store.write(engine::program_name(text), binary.serialize());
          },
          Unlocked());
  m.attr("DEFAULT_CACHE_LIMIT") = Store::kDefaultLimit;
  m.def("program_name", [](const std::string& text) { return engine::spell(engine::program_name(text)); });
  m.def("set_stores", [](std::optional<Store> cache, std::vector<Store> bundles, bool reports_misses) {
    engine::set_stores({std::move(cache), std::move(bundles), reports_misses});
  });
  m.def("hint_size", [](int64_t size, int64_t most) { engine::hint_size({size, most}); });
  m.def("forget_programs", wrap_pybind_function_no_gil([] { engine::Catalog::live().clear(); }));
}

void bind_compilers(py::module_& m) {
  py::class_<pjrt::Binary>(m, "Binary")
      .def("footprint",
           [](const pjrt::Binary& binary) {
             const pjrt::Footprint bytes = binary.footprint().value_or(pjrt::Footprint{});
             return std::tuple(bytes.arguments, bytes.results, bytes.temporaries);
           })
      .def("optimized_program", [](const pjrt::Binary& binary) { return py::bytes(binary.optimized_program()); });
  py::class_<pjrt::Topology>(m, "Topology")
      .def(py::init([](const std::string& plugin, const std::string& name, const std::string& chip_config) {
        return pjrt::Topology(pjrt::Api::load(plugin), name, chip_config);
      }))
      .def("device_kind", &pjrt::Topology::device_kind)
      .def(
          "compile", [](const pjrt::Topology& topology, const std::string& text) { return topology.compile(text); },
          Unlocked());
  m.def("compile_here",
        wrap_pybind_function_no_gil([](const std::string& text) { return engine::client().compile(text).binary(); }));
}

void bind_rehearsal(py::module_& m) {
  py::class_<Rehearsal::Noted>(m, "NotedProgram")
      .def_readonly("text", &Rehearsal::Noted::text)
      .def_readonly("located_text", &Rehearsal::Noted::located_text)
      .def_readonly("flops", &Rehearsal::Noted::flops)
      .def_readonly("devices", &Rehearsal::Noted::devices)
      .def_readonly("input_bytes", &Rehearsal::Noted::input_bytes)
      .def_readonly("output_bytes", &Rehearsal::Noted::output_bytes);
  py::class_<Rehearsal::Launched>(m, "NotedLaunch")
      .def_readonly("program", &Rehearsal::Launched::program)
      .def_readonly("other_bytes", &Rehearsal::Launched::other_bytes);

  m.def("begin_rehearsal",
        wrap_pybind_function_no_gil([](bool has_data, std::function<std::string(const std::string&)> observe) {
          settle_devices();
          device::begin_rehearsal(has_data);
          device::interpreter().observe = std::move(observe);
        }));
  m.def("end_rehearsal", wrap_pybind_function_no_gil(device::end_rehearsal));
  m.def("is_rehearsing", [] { return engine::rehearsing.load(); });
  m.def("is_rehearsing_without_data", engine::is_rehearsing_without_data);
  m.def("take_notes", [] {
    const auto rehearsal = Rehearsal::current();
    return rehearsal ? rehearsal->take() : decltype(rehearsal->take())();
  });
  m.def("resident_bytes", engine::resident_bytes);
  m.def("user_line", [] { return device::user_line(); });
}

}  // namespace

void bind_compilation(py::module_& module) {
  bind_stores(module);
  bind_compilers(module);
  bind_rehearsal(module);
}

}  // namespace torchtpu::bindings
