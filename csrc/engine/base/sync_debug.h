// Tells the user, on request, of each op that makes the host wait for the device.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace torchtpu::engine {

enum class SyncDebugMode : uint8_t { Default, Warn, Error };
inline std::atomic<SyncDebugMode> sync_debug_mode{SyncDebugMode::Default};

// To be called before the op has any effect, since it may raise.
void announce_wait(std::string_view what);

}  // namespace torchtpu::engine
