#include "engine/calls/array.h"

#include <c10/core/Allocator.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <limits>
#include <mutex>

#include "pjrt/api.h"

namespace torchtpu::engine {
namespace {

// Smaller arrays are counted, but cannot be what filled a device.
constexpr int64_t kWorthListing = 32 << 10;
constexpr size_t kLargestShown = 5;

std::array<std::atomic<int64_t>, std::numeric_limits<c10::DeviceIndex>::max() + 1> bytes_on;

struct Listed {
  std::mutex mutex;
  ska::flat_hash_map<const Array*, const char*> producers;
};

Listed& listed() {
  static auto& instance = *new Listed;
  return instance;
}

}  // namespace

Array::~Array() {
  if (!is_resident_ || pjrt::in_forked_child()) return;
  const int64_t bytes = type.bytes();
  bytes_on[device].fetch_sub(bytes, std::memory_order_relaxed);
  if (bytes < kWorthListing) return;
  const std::scoped_lock lock(listed().mutex);
  listed().producers.erase(this);
}

void Array::set_buffer(BufferPtr data, const char* op) {
  buffer = std::move(data);
  stage = Stage::Submitted;
  if (std::exchange(is_resident_, true)) return;
  const int64_t bytes = type.bytes();
  bytes_on[device].fetch_add(bytes, std::memory_order_relaxed);
  if (bytes < kWorthListing) return;
  const std::scoped_lock lock(listed().mutex);
  listed().producers[this] = op;
}

int64_t resident_bytes(c10::DeviceIndex device) { return bytes_on[device].load(std::memory_order_relaxed); }

std::string describe_residents(c10::DeviceIndex device, int64_t capacity) {
  using c10::CachingAllocator::format_size;
  std::vector<std::pair<ir::Type, const char*>> arrays;
  {
    const std::scoped_lock lock(listed().mutex);
    for (const auto& [array, op] : listed().producers) {
      if (array->device == device) arrays.emplace_back(array->type, op);
    }
  }
  std::ranges::sort(arrays, std::greater(), [](const auto& entry) { return entry.first.bytes(); });
  arrays.resize(std::min(arrays.size(), kLargestShown));
  std::string text = c10::str("\n  Tensors take ", format_size(resident_bytes(device)), " of the ",
                              format_size(capacity), " of tpu:", int{device}, ".");
  if (!arrays.empty()) text += " The largest:";
  for (const auto& [type, op] : arrays) {
    text += c10::str("\n    ", format_size(type.bytes()), ": ", c10::getDtypeNames(type.dtype).first,
                     c10::IntArrayRef(type.shape), ", from ", op);
  }
  return text;
}

}  // namespace torchtpu::engine
