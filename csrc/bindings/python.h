// The two things that the core asks of Python.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace torchtpu::bindings {

// Lets the core warn, and find users' lines. Frames in files under `libraries` count only if no other does, and frames
// under `internals` never do.
void install_interpreter(std::vector<std::string> internals, std::vector<std::string> libraries);

// Adds `register_decomposition` and `while_loop` to the module.
void bind_decompositions(pybind11::module_& module);

}  // namespace torchtpu::bindings
