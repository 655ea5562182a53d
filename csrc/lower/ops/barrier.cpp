// The barrier that a script asks for with torch.tpu.ops.optimization_barrier.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

void hold_together(const Tensors& tensors) {
  ir::Values before;
  for (const Tensor& x : tensors) before.push_back(x.value());
  const ir::Values after = ir::barrier(before);
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].assign(after[i]);
}

const Family kFamily{[] { own_op("barrier_(Tensor(a!)[] tensors) -> ()", hold_together); }};

}  // namespace
}  // namespace torchtpu::lower
