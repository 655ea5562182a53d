// A custom call that the CPU plugin hands to us, through XLA's foreign function interface.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "pjrt/api.h"

namespace torchtpu::pjrt {

struct HostCall {
  const void* input;  // The data of its first operand,
  void* output;       // and of its first result.
  // To be called once, from any thread, with the reason for a failure or with nothing. The program's other work goes
  // on until then.
  std::function<void(const std::string& error)> finish;
};

// Has custom calls of `target` go to `handler`, which must not raise. A process can have one.
void register_host_call(const Api& api, std::string_view target, void (*handler)(HostCall));

}  // namespace torchtpu::pjrt
