#include "engine/progress.h"

#include "engine/backends/platform.h"
#include "engine/engine.h"

namespace torchtpu::engine {
namespace {

// A process with other ranks looks for stalls this often.
constexpr std::chrono::milliseconds kTick{25};

class ProgressThread {
 public:
  ProgressThread() {
    std::thread([this] { serve(); }).detach();
  }

  void wake() {
    const std::scoped_lock lock(mutex_);
    has_news_ = true;
    woken_.notify_one();
  }

  void start_ticking() {
    ticks_ = true;
    wake();
  }

 private:
  [[noreturn]] void serve() {
    for (peers::Clock::time_point tick;;) {
      {
        std::unique_lock lock(mutex_);
        const auto has_news = [&] { return has_news_; };
        ticks_ ? void(woken_.wait_until(lock, tick, has_news)) : woken_.wait(lock, has_news);
        has_news_ = false;
      }
      const bool is_tick = ticks_ && peers::Clock::now() >= tick;
      if (is_tick) tick = peers::Clock::now() + kTick;
      for_each_queue([&](Queue& queue) { queue.advance(is_tick); });
    }
  }

  std::mutex mutex_;
  std::condition_variable woken_;
  bool has_news_ = false;
  std::atomic<bool> ticks_{false};
};

ProgressThread& progress_thread() {
  static auto& instance = *new ProgressThread;
  return instance;
}

}  // namespace

void wake_progress_thread() { progress_thread().wake(); }

std::shared_ptr<peers::Coordinator> coordinator_for(int rank, const std::string& host) {
  client();
  progress_thread().start_ticking();
  static std::mutex mutex;
  static auto& current = *new std::weak_ptr<peers::Coordinator>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<peers::Coordinator> coordinator = current.lock();
  if (coordinator && coordinator->rank() == rank) return coordinator;
  coordinator.reset(new peers::Coordinator(rank, host, wake_progress_thread), [](peers::Coordinator* ended) {
    if (!pjrt::in_forked_child()) delete ended;
  });
  current = coordinator;
  return coordinator;
}

}  // namespace torchtpu::engine
