#include "device/runtime/precision.h"

#include <ATen/Context.h>

namespace torchtpu::device {
namespace {

using at::Float32Backend;
using at::Float32Op;
using at::Float32Precision;
using ir::Precision;

// Every setter, old or new, writes what this reads. The old getters would throw once both kinds have been used.
Float32Precision setting(Float32Backend backend, Float32Op op) {
  return at::globalContext().float32Precision(backend, op);
}

// `allow_tf32` writes CUDA's setting alone. "medium" shows only in the CPU's, since CUDA has nothing below TF32.
Precision matmul_precision() {
  const Float32Precision cuda = setting(Float32Backend::CUDA, Float32Op::MATMUL);
  if (cuda == Float32Precision::IEEE) return Precision::Highest;
  const Float32Precision cpu = setting(Float32Backend::MKLDNN, Float32Op::MATMUL);
  if (cpu == Float32Precision::BF16) return Precision::Default;
  return cuda == Float32Precision::TF32 || cpu == Float32Precision::TF32 ? Precision::High : Precision::Highest;
}

}  // namespace

Precisions current_precisions() {
  if (const std::optional<Precision> chosen = precision_override) return {*chosen, *chosen};
  const Precision matmul = matmul_precision();
  const Precision allowed = convolutions_follow_cudnn ? Precision::High : matmul;
  const bool is_lowered =
      allowed != Precision::Highest && setting(Float32Backend::CUDA, Float32Op::CONV) == Float32Precision::TF32;
  return {matmul, is_lowered ? allowed : Precision::Highest};
}

}  // namespace torchtpu::device
