// A plugin's client, and the buffers, events and executables that it makes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "pjrt/api.h"

namespace torchtpu::pjrt {

class Event : public Handle<PJRT_Event> {
 public:
  using Handle::Handle;
  bool is_ready() const;
  void await() const;  // Raises the error of the work that it stands for.
  void on_ready(std::function<void()> callback) const;
};

class Buffer : public Handle<PJRT_Buffer> {
 public:
  using Handle::Handle;

  // Starts a row-major copy into `host`, which must stay valid until the event is ready.
  Event download(std::span<std::byte> host, size_t rank) const;
  Buffer copy_to(PJRT_Device* device) const;
};

// What one run of a compiled program needs on its device.
struct Footprint {
  int64_t arguments = 0;
  int64_t results = 0;  // Those that do not take over an argument.
  int64_t temporaries = 0;
};

class Executable : public Handle<PJRT_LoadedExecutable> {
 public:
  using Handle::Handle;

  struct Run {
    std::vector<Buffer> results;
    Event done;
  };
  Run launch(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments, size_t result_count) const;

  std::optional<Footprint> footprint() const;
};

class Client {
 public:
  Client(const Api& api, const std::map<std::string, int64_t>& options);

  const std::vector<PJRT_Device*>& devices() const { return devices_; }
  std::string platform_name() const;
  std::string device_kind(PJRT_Device* device) const;
  std::optional<int64_t> memory_limit(PJRT_Device* device) const;

  // Copies `data` before it returns. Empty `byte_strides` mean row-major.
  Buffer upload(PJRT_Device* device, const void* data, PJRT_Buffer_Type type, std::span<const int64_t> shape,
                std::span<const int64_t> byte_strides) const;

  // Compiles StableHLO text into an executable that runs on any one device.
  Executable compile(std::string_view program) const;

 private:
  const Api& api_;
  PJRT_Client* client_;  // Never destroyed: tensors may outlive every static object.
  std::vector<PJRT_Device*> devices_;
};

// Compiles StableHLO text for one chip of a topology, such as "v5e:2x2", that need not be present.
Footprint compile_for_topology(const Api& api, std::string_view topology, std::string_view program);

}  // namespace torchtpu::pjrt
