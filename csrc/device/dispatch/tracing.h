// Runs code on tracers, to make one Function of it. Decompositions, compiled graphs, loops and kernels all use it.
#pragma once

#include <ATen/core/Tensor.h>

#include "engine/calls/trace.h"
#include "lower/tensor_meta.h"

namespace torchtpu::device {

// A tensor without data that stands for an operand.
struct Tracer {
  size_t operand;
  at::Tensor tensor;
  engine::ArrayPtr array;  // The one that it was made with. The tensor has another once it is written to.
};

class Tracing {
 public:
  // Runs `body` with no modes and no autocast. Gives false if it did something that a Function could not repeat.
  static bool run(engine::Trace::Kind kind, c10::DeviceIndex device, c10::function_ref<void(Tracing&)> body);

  // A tensor without elements has no array, so it is not listed among the tracers.
  at::Tensor tracer_for(size_t operand, const lower::TensorMeta& meta);

  const std::vector<Tracer>& tracers() const { return tracers_; }
  bool is_used(const Tracer& tracer, const engine::ArrayList& results) const;
  const engine::Trace& trace() const { return trace_; }

 private:
  Tracing(engine::Trace::Kind kind, c10::DeviceIndex device) : trace_(kind), device_(device) {}

  engine::Trace trace_;
  c10::DeviceIndex device_;
  std::vector<Tracer> tracers_;
};

}  // namespace torchtpu::device
