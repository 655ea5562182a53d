#include "device/aten/sparse.h"

#include <ATen/core/Tensor.h>
#include <ATen/native/DispatchStub.h>
#include <torch/library.h>

#include <set>

#include "device/dispatch/fallback.h"

namespace at::native {
namespace {

// Each column's place in a dense tensor. PyTorch needs it to check that a tensor is coalesced, as `torch.load` may.
Tensor flatten_indices(const Tensor& indices, IntArrayRef shape) {
  Tensor places = indices.new_zeros({indices.size(1)});
  for (int64_t row = 0; row < indices.size(0); ++row) places = places.mul(shape[row]).add(indices.select(0, row));
  return places;
}

}  // namespace

// Its header is not installed.
DECLARE_DISPATCH(decltype(&flatten_indices), flatten_indices_stub)
REGISTER_PRIVATEUSE1_DISPATCH(flatten_indices_stub, &flatten_indices)

}  // namespace at::native

namespace torchtpu::device {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;
using torch::CppFunction;

// The CPU's sparse kernels for these only rearrange a tensor's dense parts, or call dense ops on them. The views
// among them could not fall back, since the CPU gets copies.
bool suits_any_device(const std::string& name) {
  static const std::set<std::string> names = {
      // Making and copying.
      "aten::_sparse_coo_tensor_with_dims", "aten::_sparse_coo_tensor_with_dims_and_tensors",
      "aten::empty.memory_format", "aten::empty_like", "aten::zeros.out", "aten::clone", "aten::copy_",
      "aten::copy_sparse_to_sparse_", "aten::resize_", "aten::resize_as_sparse_", "aten::sparse_resize_",
      "aten::sparse_resize_and_clear_", "aten::zero_", "aten::fill_.Scalar",
      // Parts and properties.
      "aten::_indices", "aten::_values", "aten::indices", "aten::values", "aten::crow_indices", "aten::col_indices",
      "aten::ccol_indices", "aten::row_indices", "aten::_nnz", "aten::sparse_dim", "aten::dense_dim", "aten::_dimI",
      "aten::_dimV", "aten::is_coalesced", "aten::_coalesced_", "aten::is_pinned", "aten::_pin_memory",
      // Views.
      "aten::permute", "aten::unsqueeze", "aten::select.int", "aten::view_as_real", "aten::view_as_complex",
      "aten::_sparse_broadcast_to"};
  return names.contains(name);
}

template <DispatchKey Key>
void run_kernel_of(const OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(Key, *stack);
}

class OwnKernel final : public c10::OperatorKernel {
 public:
  explicit OwnKernel(SparseKernel kernel) : kernel_(std::move(kernel)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) const {
    const size_t count = op.schema().arguments().size();
    std::optional<at::Tensor> result = kernel_(op.schema(), std::span(*stack).last(count));
    if (!result) return run_on_cpu(op, stack);
    torch::jit::drop(*stack, count);
    stack->emplace_back(std::move(*result));
  }

 private:
  SparseKernel kernel_;
};

void install(const std::string& name, DispatchKey key, CppFunction kernel) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
}

template <DispatchKey CpuKey>
void install_for(DispatchKey key, const OperatorHandle& op, const std::map<std::string, SparseKernel>& ours) {
  const bool cpu_has_kernel = op.hasKernelForDispatchKey(CpuKey);
  const std::string name = c10::toString(op.operator_name());
  if (const auto found = ours.find(name); found != ours.end()) {
    install(name, key, CppFunction::makeFromBoxedFunctor(std::make_unique<OwnKernel>(found->second)));
  } else if (cpu_has_kernel && suits_any_device(name)) {
    install(name, key, CppFunction::makeFromBoxedFunction<&run_kernel_of<CpuKey>>());
  } else if (cpu_has_kernel) {
    // The key's own fallback would lose to a generic kernel, which is written for dense tensors.
    install(name, key, CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace

void register_sparse_kernels(const std::map<std::string, SparseKernel>& ours) {
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.getNamespace() != "aten") continue;
    const std::optional<OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op) continue;
    install_for<DispatchKey::SparseCPU>(DispatchKey::SparsePrivateUse1, *op, ours);
    install_for<DispatchKey::SparseCsrCPU>(DispatchKey::SparseCsrPrivateUse1, *op, ours);
    // The CPU makes a dense tensor sparse by dense ops too.
    if (name.name.starts_with("aten::_to_sparse") && op->hasKernelForDispatchKey(DispatchKey::CPU)) {
      install(c10::toString(name), DispatchKey::PrivateUse1,
              CppFunction::makeFromBoxedFunction<&run_kernel_of<DispatchKey::CPU>>());
    }
  }
}

}  // namespace torchtpu::device
