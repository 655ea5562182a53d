#include "engine/backends/host_transport.h"

#include <deque>

#include "engine/backends/platform.h"
#include "engine/calls/timeline.h"
#include "pjrt/host_call.h"

namespace torchtpu::engine {
namespace {

struct Transport {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<const Collective>> expected;
  std::deque<pjrt::HostCall> arrived;

  [[noreturn]] void serve() {
    for (;;) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return !arrived.empty(); });
      const pjrt::HostCall call = std::move(arrived.front());
      arrived.pop_front();
      std::shared_ptr<const Collective> collective;
      if (!expected.empty()) {
        collective = std::move(expected.front());
        expected.pop_front();
      }
      lock.unlock();
      std::string error = collective ? "" : "a program with collectives was run outside its process group";
      try {
        if (collective) {
          const ScopedSpan span(Track::Collectives, collective->op, collective->type.bytes(), collective->correlation);
          collective->run_on_host(call.input, call.output);
        }
      } catch (const std::exception& cause) {
        error = c10::str(describe(*collective), ", failed: ", cause.what());
      }
      collective.reset();  // Before the program can end, so that this thread never destroys a process group at exit.
      call.finish(error);
    }
  }
};

Transport& transport() {
  static auto& instance = *new Transport;
  return instance;
}

}  // namespace

void expect_collectives(std::span<const Call* const> calls) {
  const std::scoped_lock lock(transport().mutex);
  transport().expected.clear();
  for (const Call* call : calls) {
    if (call->collective) transport().expected.push_back(call->collective);
  }
}

void start_host_transport() {
  static std::once_flag once;
  std::call_once(once, [] {
    pjrt::register_host_call(client().api(), ir::kHostTransportCall, [](pjrt::HostCall call) {
      const std::scoped_lock lock(transport().mutex);
      transport().arrived.push_back(std::move(call));
      transport().changed.notify_one();
    });
    std::thread([] { transport().serve(); }).detach();
  });
}

}  // namespace torchtpu::engine
