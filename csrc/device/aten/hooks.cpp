// The hooks by which PyTorch finds the device's generators, pinned memory and profiler.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "device/aten/autograd_threads.h"
#include "device/runtime/generator.h"
#include "device/runtime/guard.h"
#include "device/runtime/pinned.h"
#include "device/storage/allocator.h"
#include "engine/backends/platform.h"

namespace torchtpu::device {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return engine::device_count() > 0; }
  c10::DeviceIndex deviceCount() const override { return engine::device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }

  // Autograd asks this before any pass that reaches the device.
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override {
    start_autograd_threads();
    return engine::has_started();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return new_generator(device); }

  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  c10::Device getDeviceFromPtr(void* address) const override {
    return {c10::kPrivateUse1, locate(address).state->device()};
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, static_cast<int64_t>(bytes));
  }
};

// An op takes no device time of its own, since it only records a call, so the profiler shows host time alone.
class ProfilerStubs final : public torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

 public:
  void record(c10::DeviceIndex* device, Event* event, int64_t* nanoseconds) const override {
    if (device) *device = current_device();
    if (event) *event = std::make_shared<char>();
    if (nanoseconds) *nanoseconds = c10::getTime();
  }
  float elapsed(const Event* /*start*/, const Event* /*end*/) const override { return 0; }
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override {
    for (int device = 0; device < engine::device_count(); ++device) visit(device);
  }
  void synchronize() const override {}
};

const bool kRegistered = [] {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  torch::profiler::impl::registerPrivateUse1Methods(new ProfilerStubs);
  return true;
}();

}  // namespace
}  // namespace torchtpu::device
