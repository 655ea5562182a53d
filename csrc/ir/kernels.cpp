#include "ir/kernels.h"

namespace torchtpu::ir {
namespace {

// A smaller table is read as fast by the TensorCore, and fewer rows do not repay the handing over.
constexpr int64_t kLeastTableRows = 1 << 14;
constexpr int64_t kLeastRowsTouched = 1 << 10;

}  // namespace

bool suits_sparse_core(const Function& function, const Node& node) {
  const bool adds = node.prim == Prim::Scatter && node.regions[0]->nodes().back().prim == Prim::Add;
  if (node.prim != Prim::Gather && !adds) return false;
  const Type& table = function.type(node.operands[0]);
  const Type& index = function.type(node.operands[1]);
  return table.rank() == 2 && node.attrs[0] == Dims{0} && node.attrs[1].empty() && index.dtype == DType::Int &&
         (table.dtype == DType::Float || table.dtype == DType::BFloat16) && table.shape[0] >= kLeastTableRows &&
         index.numel() >= kLeastRowsTouched;
}

}  // namespace torchtpu::ir
