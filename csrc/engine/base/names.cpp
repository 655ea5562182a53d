#include "engine/base/names.h"

#include <mutex>
#include <set>
#include <string>

namespace torchtpu::engine {

const char* intern(std::string_view text) {
  static std::mutex mutex;
  static auto& names = *new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return names.emplace(text).first->c_str();
}

}  // namespace torchtpu::engine
