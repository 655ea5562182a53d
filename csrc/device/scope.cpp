#include "device/scope.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <future>

#include "engine/queue.h"
#include "engine/rehearsal.h"
#include "engine/runtime.h"
#include "engine/trace.h"

// Declared in graph_task.h, which takes longer to compile than this whole file.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}

namespace torchtpu::device {
namespace {

thread_local bool inside_op = false;

engine::Phase current_phase(bool tracks_gradient) {
  using engine::Phase;
  if (torch::autograd::get_current_graph_task_id() >= 0) {
    return c10::GradMode::is_enabled() ? Phase::Recompute : Phase::Backward;
  }
  return tracks_gradient && c10::GradMode::is_enabled() ? Phase::Forward : Phase::Other;
}

}  // namespace

void run_as_op(c10::DeviceIndex device, bool tracks_gradient, c10::function_ref<void()> body) {
  if (inside_op || engine::Trace::current()) return body();
  engine::Queue& queue = engine::Queue::of(device);
  const engine::Phase phase = current_phase(tracks_gradient);
  ir::Origin origin = engine::rehearsing ? std::make_shared<std::string>(interpreter().observe("op")) : nullptr;
  queue.begin_op(phase);
  {
    inside_op = true;
    engine::Setting& setting = engine::setting();
    setting = {phase, std::move(origin)};
    const auto leave = c10::make_scope_exit([&] {
      inside_op = false;
      setting = {};
    });
    body();
  }
  const engine::Mode mode = engine::mode;
  if (mode == engine::Mode::Strict) queue.flush();
  if (mode == engine::Mode::Debug) queue.synchronize();
  report_notices();
}

std::shared_ptr<const std::string> user_line() {
  const ir::Origin& known = engine::setting().line;
  return known ? known : std::make_shared<const std::string>(interpreter().find_line());
}

void report_notices() {
  for (const std::string& text : engine::take_notices()) interpreter().warn(text + "\n  at " + *user_line());
}

void run_with_plain_dispatch(c10::function_ref<void()> body) {
  static const auto& plain = *std::async(std::launch::async, [] { return new at::ThreadLocalState; }).get();
  const at::ThreadLocalStateGuard state(plain);
  const c10::AutoGradMode no_grad(false);
  body();
}

Interpreter& interpreter() {
  static auto& instance = *new Interpreter;
  return instance;
}

}  // namespace torchtpu::device
