// Between an array's buffer, which may be padded or missing, and the host.
#pragma once

#include "engine/compile/program_cache.h"

namespace torchtpu::engine {

// Copies an array to `host`, row-major. It releases the queue's `lock` before it waits.
void download(Backend& backend, const Array& array, std::span<std::byte> host, std::unique_lock<std::mutex>& lock);

// A placeholder reads as zeros, which are valid ids. A lone real number reads as 1, which has a logarithm.
void fill_as_placeholder(const ir::Type& type, std::span<std::byte> host);

// Gives a plan's inputs the padding that its program expects. Doing that on the device would take a compile for each
// true shape, so it goes by way of the host, one input at a time. It needs the queue's lock.
class Repadding {
 public:
  // Gives the download that it must wait for before it can go on, or null once all inputs are right.
  EventPtr advance(Backend& backend, const Plan& plan, const Program& program);

 private:
  BufferPtr source_;  // The one that is being downloaded.
  std::shared_ptr<std::vector<std::byte>> host_;
  EventPtr downloaded_;
};

bool is_out_of_memory(const std::exception& error);

// Raises a backend's `error` as the exception that PyTorch has for it.
[[noreturn]] void raise(Backend& backend, c10::DeviceIndex device, const std::exception& error,
                        const std::string& context, const std::string& details = "");

}  // namespace torchtpu::engine
