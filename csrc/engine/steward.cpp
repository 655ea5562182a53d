#include "engine/steward.h"

#include "engine/queue.h"
#include "engine/runtime.h"

namespace torchtpu::engine {
namespace {

constexpr std::chrono::milliseconds kTick{25};

class Steward {
 public:
  Steward() {
    std::thread([this] { serve(); }).detach();
  }

  void wake() {
    const std::scoped_lock lock(mutex_);
    has_news_ = true;
    woken_.notify_one();
  }

 private:
  [[noreturn]] void serve() {
    for (peers::Clock::time_point tick;;) {
      {
        std::unique_lock lock(mutex_);
        woken_.wait_until(lock, tick, [&] { return has_news_; });
        has_news_ = false;
      }
      const bool is_tick = peers::Clock::now() >= tick;
      if (is_tick) tick = peers::Clock::now() + kTick;
      Queue::for_each([&](Queue& queue) { queue.tend(is_tick); });
    }
  }

  std::mutex mutex_;
  std::condition_variable woken_;
  bool has_news_ = false;
};

Steward& steward() {
  static auto& instance = *new Steward;
  return instance;
}

}  // namespace

void wake_steward() { steward().wake(); }

std::shared_ptr<peers::Liaison> liaison_for(int rank, const std::string& host) {
  client();
  steward();
  static std::mutex mutex;
  static auto& current = *new std::weak_ptr<peers::Liaison>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<peers::Liaison> liaison = current.lock();
  if (liaison && liaison->rank() == rank) return liaison;
  liaison.reset(new peers::Liaison(rank, host, wake_steward), [](peers::Liaison* ended) {
    if (!pjrt::in_forked_child()) delete ended;
  });
  current = liaison;
  return liaison;
}

}  // namespace torchtpu::engine
