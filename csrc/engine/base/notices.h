// What the engine has to tell the user. It waits here for a caller that may enter Python.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "engine/base/backend.h"

namespace torchtpu::engine {

// Whether anybody wants to hear of more than warnings.
inline std::atomic<bool> explaining{false};

struct Notice {
  const char* kind;  // "warning", "cut", "compile", "read" or "fallback".
  std::string text;
  const char* line = nullptr;  // If it is not the line of whoever takes the notice.
  CompilationPtr compilation{};
};

void post(Notice notice);
inline void post_warning(std::string text) { post({"warning", std::move(text)}); }
std::vector<Notice> take_notices();

}  // namespace torchtpu::engine
