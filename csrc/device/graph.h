// A compiled region as one Function: its ops are replayed once on placeholders, through the kernels of eager mode.
#pragma once

#include "device/signature.h"

namespace torchtpu::device {

// Replays the region on stand-ins for its arguments, and gives the tensors among its results.
using Replay = c10::function_ref<std::vector<at::Tensor>(const std::vector<c10::IValue>&)>;

// The region may write to its arguments and draw random numbers. A CPU tensor without dimensions reaches it as a
// tensor on the device. There is no Function if it reads a value, uploads one, or falls back.
lower::Lowered trace_graph(Replay replay, const Arguments& arguments, const Signature& signature);

// Calls a traced graph as one op. `is_forward` says that it has a backward graph.
std::vector<at::Tensor> run_graph(const lower::Lowered& lowered, const Signature& signature, bool is_forward);

// A module that takes every tensor among the arguments, and makes no checks. There is none if the graph needs a host.
std::optional<std::string> print_graph(const lower::Lowered& lowered, const Signature& signature);

}  // namespace torchtpu::device
