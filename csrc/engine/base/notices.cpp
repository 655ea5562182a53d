#include "engine/base/notices.h"

#include <mutex>
#include <utility>

namespace torchtpu::engine {
namespace {

struct Notices {
  std::mutex mutex;
  std::vector<Notice> waiting;
};

std::atomic<bool> has_notices{false};

Notices& notices() {
  static auto& instance = *new Notices;
  return instance;
}

}  // namespace

void post(Notice notice) {
  const std::scoped_lock lock(notices().mutex);
  notices().waiting.push_back(std::move(notice));
  has_notices = true;
}

std::vector<Notice> take_notices() {
  if (!has_notices) return {};
  const std::scoped_lock lock(notices().mutex);
  has_notices = false;
  return std::exchange(notices().waiting, {});
}

}  // namespace torchtpu::engine
