#include "engine/compile/compile_pool.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace torchtpu::engine {

CompilationPtr CompilePool::submit(Task task) {
  auto compilation = std::make_shared<Compilation>();
  const std::scoped_lock lock(mutex_);
  if (threads_ < most_threads_) {
    std::thread([this] { serve(); }).detach();
    ++threads_;
  }
  queued_.push_back({compilation, std::move(task)});
  return compilation;
}

void CompilePool::join() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [&] { return threads_ == 0; });
}

void CompilePool::serve() {
  const auto priority_of = [](const Queued& queued) {
    const CompilationPtr compilation = queued.compilation.lock();
    return compilation ? compilation->priority.load() : Compilation::Priority::Ahead;
  };
  std::unique_lock lock(mutex_);
  while (!queued_.empty()) {
    const auto next = std::ranges::max_element(queued_, {}, priority_of);
    Queued taken = std::move(*next);
    queued_.erase(next);
    lock.unlock();
    if (const std::shared_ptr<Compilation> compilation = taken.compilation.lock()) {
      try {
        compilation->finish(std::exchange(taken.task, nullptr)());
      } catch (const std::exception&) {
        compilation->set(std::current_exception());
      }
    }
    lock.lock();
  }
  --threads_;
  idle_.notify_all();
}

}  // namespace torchtpu::engine
