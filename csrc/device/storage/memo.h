// The memos of Functions, and the tests' check that their keys hold all that their builders read.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <source_location>

#include "engine/base/lru.h"
#include "engine/calls/array.h"
#include "lower/context.h"

namespace torchtpu::device {

// While it is set, each hit in a memo is built again. The call still gets what was kept, so tests see what users do.
inline std::atomic<bool> checks_memos{false};

// Notes a collision if `rebuild` gives something other than `kept`.
void check_hit(const char* name, const lower::Lowered& kept, c10::function_ref<lower::Lowered()> rebuild);
void check_hit(const char* name, const ir::FunctionPtr& kept, c10::function_ref<ir::FunctionPtr()> rebuild);

// A line for each collision since the last call.
std::vector<std::string> take_collisions();

// `T` is a FunctionPtr or a Lowered.
template <class T>
class Memo {
 public:
  explicit Memo(size_t capacity) : entries_(capacity) {}

  template <class Make>
  std::shared_ptr<const T> find_or_make(const char* name, const ir::Hash& key, const Make& make) {
    std::shared_ptr<const T> kept = entries_.find(key);
    if (!kept) return entries_.put(key, std::make_shared<const T>(make()));
    if (checks_memos.load(std::memory_order_relaxed)) check_hit(name, *kept, make);
    return kept;
  }

 private:
  engine::Lru<T> entries_;
};

// Records a call of a small Function that moves data between storages and ops, and gives its result. `make` runs only
// for a `key` that is new to `caller`: each caller builds its keys in its own way, so equal keys of two callers say
// nothing. `purpose` names the call to the user. Scalar arguments beyond `scalars` get 0.
engine::ArrayPtr call_helper(c10::DeviceIndex device, const char* purpose, ir::Hash key,
                             c10::function_ref<ir::FunctionPtr()> make, engine::ArrayList inputs,
                             c10::SmallVector<uint64_t, 2> scalars = {}, const engine::ViewRegion& region = {},
                             std::source_location caller = std::source_location::current());

}  // namespace torchtpu::device
