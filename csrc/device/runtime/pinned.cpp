#include "device/runtime/pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

namespace torchtpu::device {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto& allocator = *new PinnedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* address = c10::alloc_cpu(bytes);
    if (address) {
      const std::scoped_lock lock(mutex_);
      blocks_[static_cast<const char*>(address)] = bytes;
      stats_.allocated_bytes.increase(bytes);
    }
    return {address, address, &release, c10::kCPU};
  }

  bool owns(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    const std::scoped_lock lock(mutex_);
    const auto after = blocks_.upper_bound(byte);
    return after != blocks_.begin() && byte < std::prev(after)->first + std::prev(after)->second;
  }

  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }

  // A copy has read its source by the time it returns, so no block has to wait for the device, and none is cached.
  bool record_event(void* address, void* /*context*/, c10::Stream /*stream*/) override { return owns(address); }
  void empty_cache() override {}

  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex_);
    return stats_;
  }

  void reset_accumulated_stats() override {
    const std::scoped_lock lock(mutex_);
    stats_.allocated_bytes.reset_accumulated();
  }

  void reset_peak_stats() override {
    const std::scoped_lock lock(mutex_);
    stats_.allocated_bytes.reset_peak();
  }

 private:
  static void release(void* address) {
    PinnedAllocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    self.stats_.allocated_bytes.decrease(self.blocks_.extract(static_cast<const char*>(address)).mapped());
    c10::free_cpu(address);
  }

  std::mutex mutex_;
  std::map<const char*, size_t> blocks_;
  at::HostStats stats_;
};

const at::HostAllocatorRegistry<c10::kPrivateUse1> kRegistration(&PinnedAllocator::instance());

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* address) { return PinnedAllocator::instance().owns(address); }

}  // namespace torchtpu::device
