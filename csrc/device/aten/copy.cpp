#include "device/aten/copy.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <torch/library.h>

#include <algorithm>

#include "device/capture/capture.h"
#include "device/runtime/guard.h"
#include "device/runtime/scope.h"
#include "device/storage/access.h"
#include "device/storage/sent.h"
#include "device/storage/validity.h"
#include "engine/engine.h"

namespace torchtpu::device {
namespace {

using at::Tensor;

std::span<std::byte> bytes_of(const Tensor& host) { return {static_cast<std::byte*>(host.data_ptr()), host.nbytes()}; }

void download(const engine::ArrayPtr& array, const Tensor& host, engine::ByteRange used = {}) {
  run_as_wait([&] {
    if (const Assertions* assertions = Assertions::current()) assertions->expect_held();
    engine::queue_of(array->device).download(array, bytes_of(host), is_on_side_stream(array->device), used);
    observe(array->is_placeholder ? "placeholder read" : "read");
  });
}

Tensor download(const engine::ArrayPtr& array, engine::ByteRange used = {}) {
  Tensor host(at::detail::empty_cpu(array->type.shape, array->type.dtype));
  download(array, host, used);
  return host;
}

// How storages are saved, loaded and cloned.
bool is_raw_storage(const Tensor& tensor) {
  return tensor.scalar_type() == at::kByte && tensor.dim() == 1 && tensor.is_contiguous() &&
         std::cmp_equal(locate(tensor).state.bytes(), tensor.numel());
}

void copy_to_host(const Tensor& source, const Tensor& target) {
  const auto [state, view] = locate(source);
  const std::optional<Range> range = state.range_around(view);
  const bool is_plain = !source.is_conj() && !source.is_neg() && !target.is_conj() && !target.is_neg();
  if (range && is_plain && range->meta.matches(view.meta) && range->array->type == meta_of(target).type() &&
      target.is_contiguous()) {
    download(range->array, target);
  } else {
    target.copy_(to_host(source));
  }
}

void copy_from_host(const Tensor& source, const Tensor& target) {
  if (Capture* capture = Capture::current()) {
    return run_as_op(target.device().index(), source.requires_grad(),
                     [&] { write(target, capture->upload(source, target.scalar_type())); });
  }
  const Tensor host = source.to(target.scalar_type()).resolve_conj().resolve_neg().contiguous();
  const std::span bytes(static_cast<const std::byte*>(host.const_data_ptr()), host.nbytes());
  if (is_raw_storage(target) && host.numel() == target.numel()) return locate(target).state.stage(bytes);
  engine::ArrayPtr array = engine::upload(target.device().index(), meta_of(host).type(), bytes.data());
  // The next batch's upload records nothing, so it must not force the cut that the last step has asked for.
  if (target.is_non_overlapping_and_dense() && host.sizes() == target.sizes() && !target.is_conj() &&
      !target.is_neg() && std::cmp_equal(target.nbytes(), locate(target).state.bytes())) {
    return write(target, std::move(array));
  }
  run_as_op(target.device().index(), source.requires_grad(), [&] { write(target, std::move(array)); });
}

void copy_on_devices(const Tensor& source, const Tensor& target) {
  const c10::DeviceIndex from = source.device().index();
  const c10::DeviceIndex to = target.device().index();
  run_as_op(to, source.requires_grad(), [&] {
    if (from != to) return write(target, engine::queue_of(from).copy_to(read(source), to));
    at::assert_no_partial_overlap(target, source);
    if (source.numel() == target.numel() && is_raw_storage(source) && is_raw_storage(target)) {
      return locate(target).state.share(locate(source).state);
    }
    write(target, read(source));
  });
}

// Every copy has read its source by the time it returns, which is all that non_blocking=True may assume.
Tensor copy_from(const Tensor& source, const Tensor& target, bool /*non_blocking*/) {
  TORCH_CHECK(at::is_expandable_to(source.sizes(), target.sizes()), "copy_(): expected a source that expands to shape ",
              target.sizes(), ", got ", source.sizes());
  if (target.numel() == 0) return target;
  at::assert_no_internal_overlap(target);
  if (is_tpu(target)) warn_if_sent(target.storage());  // A copy of a whole storage does not go through write().
  if (source.is_complex() && !target.is_complex() && target.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  if (!is_tpu(source)) {
    copy_from_host(source.cpu(), target);
  } else if (is_tpu(target)) {
    copy_on_devices(source, target);
  } else if (target.is_cpu()) {
    copy_to_host(source, target);
  } else {
    target.copy_(to_host(source));
  }
  return target;
}

at::Scalar item(const Tensor& tensor) {
  TORCH_CHECK(tensor.numel() > 0, "a tensor with 0 elements cannot be converted to a scalar");
  return at::native::_local_scalar_dense_cpu(to_host(tensor).resolve_conj().resolve_neg());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_copy_from", TORCH_FN(copy_from));
  m.impl("_local_scalar_dense", TORCH_FN(item));
}

// These keys would otherwise resolve the source by a clone, which is a copy again.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

}  // namespace

Tensor to_host(const Tensor& tensor) {
  if (tensor.numel() == 0)
    return Tensor(at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  const auto [state, view] = locate(tensor);
  const std::optional<Range> range = state.range_around(view);
  // Taking a view on the device needs a program, which is worth compiling only to avoid a much larger transfer.
  constexpr int64_t kCheapBytes = 64 << 10;
  if (!range || range->meta.bytes() > std::max(4 * view.meta.bytes(), kCheapBytes)) return download(read(tensor));

  Tensor base = download(range->array, region_of(*range, view).extent);
  if (!meta_of(base).matches(range->meta)) {
    base = Tensor(at::detail::empty_strided_cpu(base.sizes(), range->meta.strides, base.scalar_type())).copy_(base);
  }
  Tensor host = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(base.storage()),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    (view.start - range->start) / ir::item_size(view.meta.dtype));
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

}  // namespace torchtpu::device
