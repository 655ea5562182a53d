// How precisely floats are multiplied, by PyTorch's settings and by ours.
#pragma once

#include <atomic>
#include <optional>

#include "ir/primitive.h"

namespace torchtpu::device {

struct Precisions {
  ir::Precision matmul = ir::Precision::Highest;
  ir::Precision convolution = ir::Precision::Highest;
};

// It stands in for all of PyTorch's settings.
inline std::atomic<std::optional<ir::Precision>> precision_override;

// Whether cuDNN's flag alone decides for convolutions, as on CUDA. It allows TF32 by default, so otherwise it can only
// keep them from following the matmul setting.
inline std::atomic<bool> convolutions_follow_cudnn{false};

Precisions current_precisions();

}  // namespace torchtpu::device
