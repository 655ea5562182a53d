// A bounded, thread-safe map from hashes to shared objects, which forgets the least recently used.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <list>
#include <memory>
#include <mutex>

#include "ir/hash.h"

namespace torchtpu::engine {

template <class T>
class Lru {
 public:
  using Pointer = std::shared_ptr<const T>;

  explicit Lru(size_t capacity) : capacity_(capacity) {}

  Pointer find(const ir::Hash& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  Pointer put(const ir::Hash& key, T item) {
    Pointer pointer = std::make_shared<const T>(std::move(item));
    const std::scoped_lock lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) entries_.erase(found->second);
    entries_.emplace_front(key, pointer);
    index_[key] = entries_.begin();
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return pointer;
  }

  // `make` runs outside the lock, so two threads may both run it.
  template <class Make>
  Pointer find_or_make(const ir::Hash& key, const Make& make) {
    Pointer found = find(key);
    return found ? found : put(key, make());
  }

 private:
  using Entries = std::list<std::pair<ir::Hash, Pointer>>;
  const size_t capacity_;
  std::mutex mutex_;
  Entries entries_;
  ska::flat_hash_map<ir::Hash, typename Entries::iterator, ir::Hash::Bucket> index_;
};

}  // namespace torchtpu::engine
