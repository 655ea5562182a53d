// A 128-bit hash that is the same in every process, and wide enough to stand for the thing hashed.
#pragma once

#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace torchtpu::ir {

struct Hash {
  uint64_t low = 0x243f6a8885a308d3;
  uint64_t high = 0x13198a2e03707344;

  // Two Feistel rounds: for a given word this is a bijection, so no input makes it forget what came before.
  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  Hash& add(T word) {
    low += static_cast<uint64_t>(word);
    high ^= scramble(low, 0x9e3779b97f4a7c15);
    low ^= scramble(high, 0xd1b54a32d192ed03);
    return *this;
  }

  Hash& add(c10::IntArrayRef words) {
    // Sizes and strides are nearly always small, and then two fit in a word.
    uint64_t all = 0;
    for (const int64_t word : words) all |= static_cast<uint64_t>(word);
    const size_t step = all >> 32 ? 1 : 2;
    add(2 * words.size() + step % 2);
    for (size_t i = 0; i < words.size(); i += step) {
      add(static_cast<uint64_t>(words[i]) |
          (step == 2 && i + 1 < words.size() ? static_cast<uint64_t>(words[i + 1]) << 32 : 0));
    }
    return *this;
  }

  Hash& add(std::string_view text) {
    add(text.size());
    for (size_t i = 0; i < text.size(); i += sizeof(uint64_t)) {
      uint64_t word = 0;
      text.copy(reinterpret_cast<char*>(&word), sizeof word, i);
      add(word);
    }
    return *this;
  }

  Hash& add(const Hash& other) { return add(other.low).add(other.high); }

  bool operator==(const Hash&) const = default;

  struct Bucket {
    size_t operator()(const Hash& hash) const { return hash.low; }
  };

 private:
  static uint64_t scramble(uint64_t word, uint64_t odd) {
    const __uint128_t wide = static_cast<__uint128_t>(word ^ 0xa4093822299f31d0) * odd;
    return static_cast<uint64_t>(wide) ^ static_cast<uint64_t>(wide >> 64);
  }
};

std::string to_hex(const Hash& hash);  // 32 digits.

}  // namespace torchtpu::ir
