#include "device/storage/sparse.h"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/SparseTensorImpl.h>

namespace torchtpu::device {
namespace {

using at::Tensor;

at::SparseTensorImpl& as_coo(const Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::SparseCsrTensorImpl& as_compressed(const Tensor& tensor) { return *at::sparse_csr::get_sparse_csr_impl(tensor); }

void expect_below(const Tensor& indices, int64_t limit, const std::string& op) {
  if (indices.numel() == 0) return;
  const int64_t least = indices.min().item<int64_t>();
  const int64_t greatest = indices.max().item<int64_t>();
  TORCH_CHECK(least >= 0 && greatest < limit, op, "(): expected the indices of a sparse tensor in [0, ", limit,
              "), got ", least < 0 ? least : greatest);
}

}  // namespace

bool is_sparse(const Tensor& tensor) {
  return tensor.defined() && (tensor.is_sparse() || at::sparse_csr::is_sparse_compressed(tensor));
}

Tensor values_of(const Tensor& tensor) {
  return tensor.is_sparse() ? as_coo(tensor).values() : as_compressed(tensor).values();
}

Tensor sparse_to_host(const Tensor& tensor, const std::string& op) {
  Tensor host = tensor.cpu();
  if (host.is_sparse()) {
    for (int64_t dim = 0; dim < host.sparse_dim(); ++dim) expect_below(as_coo(host).indices()[dim], host.size(dim), op);
    return host;
  }
  const at::SparseCsrTensorImpl& parts = as_compressed(host);
  if (parts.plain_indices().numel() == 0) return host;
  const int64_t batch_rank = parts.plain_indices().dim() - 1;
  const int64_t plain = host.layout() == at::kSparseCsr || host.layout() == at::kSparseBsr ? 1 : 0;
  const bool has_blocks = host.layout() == at::kSparseBsr || host.layout() == at::kSparseBsc;
  const int64_t block = has_blocks ? std::max<int64_t>(parts.values().size(batch_rank + 1 + plain), 1) : 1;
  expect_below(parts.plain_indices(), host.size(batch_rank + plain) / block, op);
  expect_below(parts.compressed_indices(), parts.plain_indices().size(-1) + 1, op);
  return host;
}

void assign_sparse(const Tensor& target, const Tensor& source, bool keeps_values) {
  const auto moved = [&](const Tensor& part) { return part.to(target.device()); };
  Tensor values = values_of(target);
  if (keeps_values && values.sizes() == values_of(source).sizes()) {
    values.copy_(values_of(source));
  } else {
    values = moved(values_of(source));
  }
  if (target.is_sparse()) {
    const Tensor indices = moved(as_coo(source).indices());
    as_coo(target).raw_resize_(source.sparse_dim(), source.dense_dim(), source.sizes());
    as_coo(target).set_indices_and_values_unsafe(indices, values);
    as_coo(target).set_coalesced(source.is_coalesced());
  } else {
    const at::SparseCsrTensorImpl& parts = as_compressed(source);
    as_compressed(target).set_member_tensors(moved(parts.compressed_indices()), moved(parts.plain_indices()), values,
                                             source.sizes());
  }
}

}  // namespace torchtpu::device
