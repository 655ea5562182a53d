#include "engine/launch.h"

#include <c10/util/StringUtil.h>

#include "engine/compiler.h"
#include "engine/runtime.h"
#include "engine/transfer.h"

namespace torchtpu::engine {
namespace {

[[noreturn]] void raise_check(const ir::Check& check, int64_t offender, const Site& site) {
  std::string message = check.message;
  c10::ReplaceAll(message, "{}", std::to_string(offender));
  for (size_t i = 0; i < check.bounds.size(); ++i) {
    c10::ReplaceAll(message, c10::str('{', i, '}'), std::to_string(check.bounds[i]));
  }
  message = c10::str(site.op, "(): ", message, "\n  issued at ", site.line ? *site.line : "an unknown line");
  if (mode != Mode::Debug) {
    message += "; set TORCH_TPU_LAUNCH_BLOCKING=1 to stop at the op itself";
    message += "\n  Tensors that depend on this op are invalid. All others are intact.";
  }
  TORCH_CHECK_INDEX(check.fault != ir::Fault::Index, message);
  TORCH_CHECK_LINALG(check.fault != ir::Fault::LinAlg, message);
  TORCH_CHECK(false, message);
}

}  // namespace

Launch::Launch(c10::DeviceIndex device, const Plan& plan) {
  const auto program = program_for(plan);
  // A launch that runs out of memory midway loses all its outputs and donated inputs, so refuse a hopeless one here.
  if (program->bytes > capacity(device)) {
    throw pjrt::Error(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                      c10::str("it needs ", program->bytes, " bytes, and the device has ", capacity(device)));
  }

  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(plan.inputs.size() + 1);
  for (const Value* input : plan.inputs) arguments.push_back(input->buffer.get());
  pjrt::Buffer scalars;
  if (program->takes_scalars) {
    const std::vector<uint32_t> words = pack(plan);
    scalars = upload_buffer(device, {ir::DType::UInt32, {std::ssize(words)}}, words.data());
    arguments.push_back(scalars.get());
  }

  auto run = program->executable.launch(client().devices()[device], arguments, plan.outputs.size() + plan.has_checks);
  ++counters.launches;
  done_ = std::move(run.done);
  for (size_t i = 0; i < plan.outputs.size(); ++i) plan.outputs[i]->buffer = std::move(run.results[i]);
  if (!plan.has_checks) return;
  for (const Call* call : plan.calls) {
    if (!call->function->checks().empty()) checked_.emplace_back(call->function, call->site);
  }
  report_arrived_ = run.results.back().download(std::as_writable_bytes(std::span(report_)), 1);
}

// The plugin writes into `report_` until the event is ready.
Launch::~Launch() {
  if (report_arrived_ && !pjrt::in_forked_child() && !report_arrived_.is_ready()) outcome();
}

bool Launch::is_done() const { return done_.is_ready() && (!report_arrived_ || report_arrived_.is_ready()); }

std::exception_ptr Launch::outcome() const {
  try {
    try {
      if (report_arrived_) report_arrived_.await();
      done_.await();
    } catch (const pjrt::Error& error) {
      raise(error, "a program failed on the tpu device, and the tensors that it computed are invalid");
    }
    raise_failed_check();
    return nullptr;
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

void Launch::raise_failed_check() const {
  int64_t number = report_[0];
  if (number < 0) return;
  for (const auto& [function, site] : checked_) {
    const std::vector<ir::Check>& checks = function->checks();
    if (number < std::ssize(checks)) raise_check(checks[number], report_[1], site);
    number -= std::ssize(checks);
  }
}

}  // namespace torchtpu::engine
