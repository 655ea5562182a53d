// A free list for objects that a step makes by the thousand and frees all at once, which is malloc's slowest pattern.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>
#include <utility>

namespace torchtpu::engine {

template <class T>
class FreeListed {
 public:
  static void* operator new(size_t bytes) {
    Block* block = nullptr;
    with_list([&] {
      if (!first_) return;
      block = std::exchange(first_, first_->next);
      --count_;
    });
    return block ? block : ::operator new(bytes);
  }

  static void operator delete(void* memory) {
    with_list([&] {
      if (count_ == kMost) return;
      first_ = ::new (std::exchange(memory, nullptr)) Block{first_};
      ++count_;
    });
    ::operator delete(memory);
  }

 private:
  friend T;
  FreeListed() = default;

  struct Block {
    Block* next;
  };

  // A thread that finds the list busy does without it, so nothing ever waits, not even a forked child.
  template <class Use>
  static void with_list(const Use& use) {
    if (busy_.test_and_set(std::memory_order_acquire)) return;
    use();
    busy_.clear(std::memory_order_release);
  }

  static constexpr size_t kMost = 1 << 16;
  static inline std::atomic_flag busy_;
  static inline Block* first_ = nullptr;
  static inline size_t count_ = 0;
};

}  // namespace torchtpu::engine
