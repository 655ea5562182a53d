// What the files of the module torchtpu._C share.
#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace torchtpu::bindings {

// Lets the core warn, and find users' lines. Frames in files under `libraries` count only if no other does, and frames
// under `internals` never do.
void install_interpreter(std::vector<std::string> internals, std::vector<std::string> libraries);

// Each adds its names to the module.
void bind_compilation(pybind11::module_& module);
void bind_decompositions(pybind11::module_& module);
void bind_distributed(pybind11::module_& module);
void bind_errors(pybind11::module_& module);
void bind_graphs(pybind11::module_& module);
void bind_inspection(pybind11::module_& module);
void bind_kernels(pybind11::module_& module);
void bind_optimizers(pybind11::module_& module);
void bind_translation(pybind11::module_& module);

// Launches all that is pending on every device, and waits for it and for the compiler. It raises no error of theirs.
void drain_devices();

}  // namespace torchtpu::bindings
