#include "device/aten/autograd_threads.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "engine/backends/platform.h"

namespace torchtpu::device {
namespace {

using torch::autograd::Engine;

std::atomic<bool> are_held_back{false};

// Only a subclass may name these members.
struct Threads : Engine {
  static bool exist() { return !(get_default_engine().*&Threads::device_ready_queues_).empty(); }
  static void start() { (get_default_engine().*&Threads::start_device_threads)(); }
};

// Autograd sizes one set of threads for all kinds of device, and cannot add to it.
bool has_other_accelerator() {
  for (const c10::DeviceType type : {c10::kCUDA, c10::kXPU}) {
    if (c10::impl::hasDeviceGuardImpl(type) && c10::impl::getDeviceGuardImpl(type)->deviceCount() > 0) return true;
  }
  return false;
}

// Autograd counts the devices once, and starts no thread if it finds none. Nothing misses the guard meanwhile: the
// device has no tensor yet, and cannot start without the GIL.
void hold_back() {
  if (has_other_accelerator()) return;
  auto& entry = c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kPrivateUse1)];
  const auto restore = c10::make_scope_exit([&entry, guard = entry.exchange(nullptr)] { entry = guard; });
  Engine::get_default_engine().initialize_device_threads_pool();
  are_held_back = true;
}

}  // namespace

void prepare_backward() {
  static bool is_first = true;
  if (engine::has_started()) {
    start_autograd_threads();
  } else if (std::exchange(is_first, false)) {
    hold_back();
  }
}

void start_autograd_threads() {
  if (!are_held_back) return;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!Threads::exist()) Threads::start();
  are_held_back = false;
}

}  // namespace torchtpu::device
