// All that decides which Function a call needs, hashed in one pass over its arguments.
#pragma once

#include "device/dispatch/implementation.h"
#include "device/runtime/precision.h"
#include "ir/hash.h"

namespace torchtpu::device {

struct Signature {
  Signature(const Implementation& implementation, const Arguments& arguments);

  // Of a compiled graph, which takes CPU tensors as data and numbers as constants.
  explicit Signature(const Arguments& arguments);

  ir::Hash hash;
  Arguments operands;  // The tensors, and the numbers that the lowering takes as data.
  c10::DeviceIndex device = -1;
  bool tracks_gradient = false;
  std::optional<at::Generator> generator;
  Precisions precisions;

 private:
  void add(const c10::IValue& value, bool as_operand);
  void add_tensor(const c10::IValue& value);
  void add_number(const c10::Scalar& number);

  const char* name_;
  bool takes_host_tensors_as_data_;
};

// The value of an operand that is a number or a CPU tensor.
c10::Scalar host_number(const c10::IValue& operand);

}  // namespace torchtpu::device
