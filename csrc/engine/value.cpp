#include "engine/value.h"

#include <c10/core/Allocator.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <limits>
#include <mutex>

#include "engine/runtime.h"

namespace torchtpu::engine {
namespace {

// Smaller values are counted, but cannot be what filled a device.
constexpr int64_t kWorthListing = 32 << 10;
constexpr size_t kLargestShown = 5;

std::array<std::atomic<int64_t>, std::numeric_limits<c10::DeviceIndex>::max() + 1> bytes_on;

struct Listed {
  std::mutex mutex;
  ska::flat_hash_map<const Value*, const char*> makers;
};

Listed& listed() {
  static auto& instance = *new Listed;
  return instance;
}

}  // namespace

Value::~Value() {
  if (!is_resident_ || pjrt::in_forked_child()) return;
  const int64_t bytes = type.bytes();
  bytes_on[device].fetch_sub(bytes, std::memory_order_relaxed);
  if (bytes < kWorthListing) return;
  const std::scoped_lock lock(listed().mutex);
  listed().makers.erase(this);
}

void Value::settle(pjrt::Buffer data, const char* op) {
  buffer = std::move(data);
  stage = Stage::Launched;
  if (std::exchange(is_resident_, true)) return;
  const int64_t bytes = type.bytes();
  bytes_on[device].fetch_add(bytes, std::memory_order_relaxed);
  if (bytes < kWorthListing) return;
  const std::scoped_lock lock(listed().mutex);
  listed().makers[this] = op;
}

int64_t resident_bytes(c10::DeviceIndex device) { return bytes_on[device].load(std::memory_order_relaxed); }

std::string describe_residents(c10::DeviceIndex device) {
  using c10::CachingAllocator::format_size;
  std::vector<std::pair<ir::Type, const char*>> values;
  {
    const std::scoped_lock lock(listed().mutex);
    for (const auto& [value, op] : listed().makers) {
      if (value->device == device) values.emplace_back(value->type, op);
    }
  }
  std::ranges::sort(values, std::greater(), [](const auto& entry) { return entry.first.bytes(); });
  values.resize(std::min(values.size(), kLargestShown));
  std::string text = c10::str("\n  Tensors take ", format_size(resident_bytes(device)), " of the ",
                              format_size(capacity(device)), " of tpu:", int{device}, ".");
  if (!values.empty()) text += " The largest:";
  for (const auto& [type, op] : values) {
    text += c10::str("\n    ", format_size(type.bytes()), ": ", c10::getDtypeNames(type.dtype).first,
                     c10::IntArrayRef(type.shape), ", from ", op);
  }
  return text;
}

std::string describe(const Site& site) {
  return c10::str(site.op, "()", site.place.line ? " at " : "", site.place.line ? site.place.line : "");
}

Setting& setting() {
  thread_local Setting current;
  return current;
}

}  // namespace torchtpu::engine
