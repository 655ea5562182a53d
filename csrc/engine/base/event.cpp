#include "engine/base/event.h"

#include <future>

namespace torchtpu::engine {

void HostEvent::set(std::exception_ptr error) {
  std::vector<std::function<void()>> callbacks;
  {
    const std::scoped_lock lock(mutex_);
    error_ = std::move(error);
    is_set_ = true;
    callbacks.swap(callbacks_);
    was_set_.notify_all();
  }
  for (const std::function<void()>& callback : callbacks) callback();
}

void HostEvent::await() const {
  if (!is_set_) {
    std::unique_lock lock(mutex_);
    was_set_.wait(lock, [&] { return is_set_.load(); });
  }
  if (error_) std::rethrow_exception(error_);
}

void HostEvent::on_ready(std::function<void()> callback) const {
  std::unique_lock lock(mutex_);
  if (!is_set_) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void wait_interruptibly(c10::function_ref<bool(std::chrono::milliseconds)> is_over) {
  while (!is_over(kBetweenInterruptChecks)) check_interrupt.load()();
}

void wait_interruptibly(const Event& event) {
  if (event.is_ready()) return;
  const auto ended = std::make_shared<std::promise<void>>();
  const std::future<void> end = ended->get_future();
  event.on_ready([ended] { ended->set_value(); });
  wait_interruptibly([&](auto time) { return end.wait_for(time) == std::future_status::ready; });
}

}  // namespace torchtpu::engine
