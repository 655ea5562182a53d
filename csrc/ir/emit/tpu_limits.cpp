#include "ir/emit/tpu_limits.h"

#include <algorithm>

namespace torchtpu::ir {

bool compiles_for_tpu(const Function& function) {
  return std::ranges::all_of(function.nodes(), [](const Node& node) {
    if (node.prim == Prim::Kernel && !node.text.empty()) return true;
    if (node.prim == Prim::Fft) return c10::toRealValueType(node.types[0].dtype) != DType::Double;
    if (node.prim == Prim::Dot || node.prim == Prim::Convolution) return node.dtype != DType::Long;
    return std::ranges::all_of(node.regions, [](const FunctionPtr& region) { return compiles_for_tpu(*region); });
  });
}

}  // namespace torchtpu::ir
