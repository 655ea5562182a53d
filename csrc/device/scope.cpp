#include "device/scope.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <future>

#include "engine/queue.h"
#include "engine/runtime.h"
#include "engine/trace.h"

// Declared in graph_task.h, which takes longer to compile than this whole file.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}

namespace torchtpu::device {
namespace {

thread_local bool inside_op = false;

}  // namespace

void run_as_op(c10::DeviceIndex device, bool tracks_gradient, c10::function_ref<void()> body) {
  if (inside_op || engine::Trace::current()) return body();
  engine::Queue& queue = engine::Queue::of(device);
  using engine::Phase;
  const bool is_backward = torch::autograd::get_current_graph_task_id() >= 0;
  queue.begin_op(is_backward                                      ? Phase::Backward
                 : tracks_gradient && c10::GradMode::is_enabled() ? Phase::Forward
                                                                  : Phase::Other);
  {
    inside_op = true;
    const auto leave = c10::make_scope_exit([] { inside_op = false; });
    body();
  }
  const engine::Mode mode = engine::mode;
  if (mode == engine::Mode::Strict) queue.flush();
  if (mode == engine::Mode::Debug) queue.synchronize();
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
