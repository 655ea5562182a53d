#include "device/memo.h"

#include "engine/lru.h"
#include "engine/trace.h"

namespace torchtpu::device {

engine::ValuePtr call_helper(c10::DeviceIndex device, const char* purpose, ir::Hash key,
                             c10::function_ref<ir::FunctionPtr()> make, engine::ValueList inputs,
                             c10::SmallVector<uint64_t, 2> scalars, std::source_location caller) {
  static auto& memo = *new engine::Lru<ir::FunctionPtr>(1 << 14);
  key.add(reinterpret_cast<uintptr_t>(caller.file_name())).add(caller.line());
  ir::FunctionPtr function = *memo.find_or_make(key, make);
  scalars.resize(function->slots().size());
  return std::move(engine::record(device, {std::move(function), std::move(inputs), std::move(scalars), {purpose}})[0]);
}

}  // namespace torchtpu::device
