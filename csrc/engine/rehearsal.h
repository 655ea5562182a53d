// Notes the programs that a run would launch on another device, and can do without the data of large tensors.
#pragma once

#include "engine/catalog.h"

namespace torchtpu::engine {

// Whether a rehearsal is under way, and whether it makes placeholders. The hot path asks these.
inline std::atomic<bool> rehearsing{false};
inline std::atomic<bool> rehearsing_without_data{false};
inline bool is_rehearsing_without_data() { return rehearsing_without_data.load(std::memory_order_relaxed); }

class Rehearsal {
 public:
  struct Noted {
    std::string text;          // As a live run would compile it.
    std::string located_text;  // With the origin of each primitive.
    size_t primitives = 0;
    int64_t flops = 0;   // Of its products and convolutions.
    size_t devices = 0;  // That run it together, if it has collectives.
    int64_t input_bytes = 0;
    int64_t output_bytes = 0;  // Of those that take over no input.
  };
  struct Launched {
    size_t program;
    int64_t other_bytes;  // What the device held besides the program's inputs.
  };

  // The queues must be empty when one begins and when it ends. `spared` are values that the caller holds, once each,
  // in order to put them back afterwards; a live run would have freed or donated them.
  static void begin(bool has_data, std::vector<Value*> spared);
  static void end();
  static std::shared_ptr<Rehearsal> current();

  Rehearsal(bool has_data, std::vector<Value*> spared);
  bool has_data() const { return has_data_; }
  void note(c10::DeviceIndex device, Calls& run);

  // What has been noted since the last call. Programs are numbered in the order in which they are given.
  std::pair<std::vector<Noted>, std::vector<Launched>> take();

 private:
  const bool has_data_;
  const std::vector<Value*> spared_;
  std::mutex mutex_;
  Catalog catalog_;
  size_t program_count_ = 0;
  std::vector<Noted> programs_;
  std::vector<Launched> launches_;
};

// Libraries branch on ids, masks and counters, so those are really computed. This takes all other calls out of `run`
// and makes their results placeholders.
void keep_only_small_work(Calls& run);

bool is_too_large_to_rehearse(const ir::Type& type);
void make_placeholder(Value& value, const char* op);

// A placeholder reads as zeros, which are valid ids. A lone real number reads as 1, which has a logarithm.
void fill_as_placeholder(const ir::Type& type, std::span<std::byte> host);

}  // namespace torchtpu::engine
