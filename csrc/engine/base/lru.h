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
    return found->second->item;
  }

  // The newest entry stays whatever it weighs.
  Pointer put(const ir::Hash& key, Pointer item, size_t weight = 1) {
    const std::scoped_lock lock(mutex_);
    remove(key);
    entries_.push_front({key, item, weight});
    index_[key] = entries_.begin();
    weight_ += weight;
    while (weight_ > capacity_ && entries_.size() > 1) remove(entries_.back().key);
    return item;
  }

  void erase(const ir::Hash& key) {
    const std::scoped_lock lock(mutex_);
    remove(key);
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    while (!entries_.empty()) remove(entries_.back().key);
  }

  // `make` runs outside the lock, so two threads may both run it.
  template <class Make>
  Pointer find_or_make(const ir::Hash& key, const Make& make) {
    Pointer found = find(key);
    return found ? found : put(key, std::make_shared<const T>(make()));
  }

 private:
  struct Entry {
    ir::Hash key;
    Pointer item;
    size_t weight;
  };
  using Entries = std::list<Entry>;

  void remove(ir::Hash key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return;
    weight_ -= found->second->weight;
    entries_.erase(found->second);
    index_.erase(found);
  }

  const size_t capacity_;
  size_t weight_ = 0;
  std::mutex mutex_;
  Entries entries_;
  ska::flat_hash_map<ir::Hash, typename Entries::iterator, ir::Hash::Bucket> index_;
};

}  // namespace torchtpu::engine
