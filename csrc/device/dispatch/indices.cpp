#include "device/dispatch/indices.h"

#include <algorithm>

#include "device/storage/access.h"

namespace torchtpu::device {

c10::IValue device_indices(const at::Tensor& indexed, const c10::IValue& indices, bool keep_mask) {
  TORCH_CHECK(is_tpu(indexed), "indices should be either on cpu or on the same device as the indexed tensor (",
              indexed.device(), ")");
  const auto is_given = [](const c10::IValue& index) { return index.isTensor() && index.toTensor().defined(); };
  keep_mask = keep_mask && std::ranges::count_if(indices.toListRef(), is_given) == 1;

  c10::List<std::optional<at::Tensor>> result;
  for (const c10::IValue& item : indices.toListRef()) {
    if (!is_given(item)) {
      result.push_back(std::nullopt);
      continue;
    }
    const at::Tensor& index = item.toTensor();
    const auto moved = [&](const at::Tensor& tensor) { return tensor.is_cpu() ? tensor.to(indexed.device()) : tensor; };
    if (keep_mask || (index.scalar_type() != at::kBool && index.scalar_type() != at::kByte)) {
      result.push_back(moved(index));
      continue;
    }
    const size_t first = result.size();
    TORCH_CHECK_INDEX(std::cmp_less_equal(first + index.dim(), indexed.dim()) &&
                          indexed.sizes().slice(first, index.dim()) == index.sizes(),
                      "index(): expected a mask that matches shape ", indexed.sizes(), " from dimension ", first,
                      ", got ", index.sizes());
    for (const at::Tensor& column : moved(index.nonzero()).unbind(1)) result.push_back(column);
  }
  return result;
}

}  // namespace torchtpu::device
