#include "ir/emit/flops.h"

namespace torchtpu::ir {

int64_t flops_of(const Function& function) {
  int64_t total = 0;
  for (const Node& node : function.nodes()) {
    if (node.prim == Prim::Dot) {
      total += 2 * node.types[0].numel() * product(take(function.type(node.operands[0]).shape, node.attrs[2]));
    } else if (node.prim == Prim::Convolution) {
      const Type& kernel = function.type(node.operands[1]);
      total += 2 * node.types[0].numel() * (kernel.numel() / kernel.shape[node.attrs[1][0]]) / product(node.attrs[4]);
    }
  }
  return total;
}

}  // namespace torchtpu::ir
