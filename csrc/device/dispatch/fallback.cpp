#include "device/dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "device/dispatch/implementation.h"
#include "device/dispatch/overlap.h"
#include "device/dispatch/registration.h"
#include "device/runtime/generator.h"
#include "device/runtime/guard.h"
#include "device/runtime/scope.h"
#include "device/storage/access.h"
#include "device/storage/sparse.h"
#include "engine/calls/trace.h"

namespace torchtpu::device {
namespace {

struct Record {
  std::mutex mutex;
  std::map<std::string, int64_t> counts;
  std::set<std::string> warned;
};

Record& record() {
  static auto& instance = *new Record;
  return instance;
}

// The key under which the CPU will look for its kernel.
c10::DispatchKey cpu_key_for(std::span<const c10::IValue> arguments) {
  c10::DispatchKey key = c10::DispatchKey::CPU;
  for (const c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (is_sparse(tensor) && key != c10::DispatchKey::SparseCsrCPU)
        key = tensor.is_sparse() ? c10::DispatchKey::SparseCPU : c10::DispatchKey::SparseCsrCPU;
      return tensor;
    });
  }
  return key;
}

void announce(const c10::OperatorHandle& op, c10::DispatchKey key) {
  const std::string& name = op.schema().name();
  const char* lack = key == c10::DispatchKey::CPU ? " has no kernel for the tpu device"
                                                  : " has no kernel for these sparse tensors on the tpu device";
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(key), name, lack, ", nor for the CPU");
  TORCH_CHECK(!fallback_is_error, name, lack,
              ", and TORCH_TPU_FALLBACK=error forbids running it on the CPU\n  issued at ", user_line());
  if (engine::explaining) engine::post({"fallback", name});
  observe(name);
  std::unique_lock lock(record().mutex);
  ++record().counts[name];
  if (!record().warned.insert(name).second) return;
  lock.unlock();
  interpreter().warn(c10::str(name, lack, " and runs on the CPU, which is slow\n  issued at ", user_line(),
                              "; torch.tpu.stats() counts such calls"));
}

c10::DeviceIndex device_of(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && !found) found = argument.toDevice();
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!is_tpu(tensor)) return tensor;
      TORCH_CHECK(!found || index_of(found) == tensor.device().index(), op.schema().name(),
                  ": Expected all tensors to be on the same device, but found ", *found, " and ", tensor.device());
      found = tensor.device();
      return tensor;
    });
  }
  return index_of(found);
}

// Seeds the CPU's draws from the device's generator, so that its seed and its saved state govern this op too.
at::Generator host_generator(const c10::IValue& given, c10::DeviceIndex device) {
  const Draw state = draw(given.isNone() ? std::nullopt : std::optional(given.toGenerator()), device);
  return at::detail::createCPUGenerator(ir::Hash().add(state.seed).add(state.offset).low);
}

at::Tensor host_copy(const at::Tensor& tensor, const c10::OperatorHandle& op, bool is_out) {
  if (!is_tpu(tensor)) return tensor.cpu();
  // It is overwritten unread, and may be invalid until then. Kernels do read the indices of a sparse one.
  if (is_out && !is_sparse(tensor)) return at::zeros_like(tensor, at::kCPU);
  const at::Tensor host = is_sparse(tensor) ? sparse_to_host(tensor, familiar_name(op)) : tensor.cpu();
  // A kernel may ask this before it keeps what its backward pass reads, as that of a sparse product's maximum does.
  return tensor.requires_grad() ? host.set_requires_grad(true) : host;
}

// `old_values` is what `host` had before the op, if it is sparse.
void write_back(const c10::IValue& host, const c10::IValue& original, const at::Tensor& old_values = {}) {
  if (original.isList()) {
    for (size_t i = 0; i < original.toListRef().size(); ++i) write_back(host.toListRef()[i], original.toListRef()[i]);
  } else if (original.isTensor() && is_tpu(original.toTensor()) && is_sparse(original.toTensor())) {
    const bool keeps_values = old_values.defined() && values_of(host.toTensor()).is_alias_of(old_values);
    assign_sparse(original.toTensor(), host.toTensor(), keeps_values);
  } else if (original.isTensor() && is_tpu(original.toTensor())) {
    const at::Tensor& source = host.toTensor();
    const at::Tensor& target = original.toTensor();
    if (source.sizes() != target.sizes()) {
      target.resize_(source.sizes());
      if (source.is_non_overlapping_and_dense())
        target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides());
    }
    target.copy_(source);
  }
}

// The CPU gets copies, which share no memory.
void check_overlap(const c10::OperatorHandle& op, std::span<const c10::IValue> given) {
  const Overlap overlap(familiar_name(op), op.hasTag(at::Tag::pointwise), op);
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    if (alias && alias->isWrite() && given[i].isTensor() && is_tpu(given[i].toTensor()))
      overlap.check(given[i].toTensor(), given);
  }
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.schema().name(),
                              ": the tpu device holds no nested or quantized tensors; keep this tensor on the CPU, or "
                              "make it dense there first");
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }
TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }
TORCH_LIBRARY_IMPL(_, SparseCsrPrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }
TORCH_LIBRARY_IMPL(_, QuantizedPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}
TORCH_LIBRARY_IMPL(_, NestedTensorPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // PyTorch gives convolutions to outside devices under a name that the CPU does not answer to.
  if (op.schema().name() == "aten::convolution_overrideable") {
    return run_on_cpu(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
  }
  engine::Trace::forbid(op.schema().name() + ", which has no kernel for the tpu device and runs on the CPU");
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  const c10::DispatchKey key = cpu_key_for(std::span(*stack).last(parameters.size()));
  // A collective writes to its tensors later, and its schema does not say that it does.
  TORCH_CHECK_NOT_IMPLEMENTED(
      key == c10::DispatchKey::CPU || op.schema().name().find("c10d") == std::string::npos, op.schema().name(),
      ": the tpu device has no collectives for sparse tensors; make this one dense, or keep ", "it on the CPU");
  announce(op, key);
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, parameters.size());
  const c10::Device device(c10::kPrivateUse1, device_of(op, given));
  if (key == c10::DispatchKey::CPU) check_overlap(op, given);

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<c10::IValue> host;
  std::vector<at::Tensor> old_values(given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (parameters[i].name() == "generator") {
      host.emplace_back(host_generator(given[i], device.index()));
    } else if (given[i].isDevice()) {
      host.emplace_back(c10::Device(c10::kCPU));
    } else {
      host.push_back(
          map_tensors(given[i], [&](const at::Tensor& t) { return host_copy(t, op, parameters[i].is_out()); }));
      if (host[i].isTensor() && is_sparse(host[i].toTensor())) old_values[i] = values_of(host[i].toTensor());
    }
  }
  std::vector<c10::IValue> results = host;
  op.callBoxed(results);

  for (size_t i = 0; i < given.size(); ++i) {
    if (parameters[i].alias_info() && parameters[i].alias_info()->isWrite())
      write_back(host[i], given[i], old_values[i]);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const c10::AliasInfo* alias = op.schema().returns()[i].alias_info();
    TORCH_CHECK_NOT_IMPLEMENTED(!alias || alias->isWrite(), op.schema().name(),
                                " gives a view, which the CPU cannot do for the tpu device");
    const auto source = std::ranges::find_if(parameters, [&](const c10::Argument& parameter) {
      return alias && parameter.alias_info() && *parameter.alias_info() == *alias;
    });
    stack->push_back(source != parameters.end()
                         ? given[source - parameters.begin()]
                         : map_tensors(results[i], [&](const at::Tensor& t) { return t.to(device); }));
  }
}

std::map<std::string, int64_t> fallback_counts() {
  const std::scoped_lock lock(record().mutex);
  return record().counts;
}

void reset_fallback_counts() {
  const std::scoped_lock lock(record().mutex);
  record().counts.clear();
}

}  // namespace torchtpu::device
