// Host numbers as the bit patterns that constants and scalar arguments hold.
#pragma once

#include <c10/core/Scalar.h>

#include "ir/type.h"

namespace torchtpu::ir {

// The bits of `number` cast to the real type `dtype`, as Tensor.to casts it: integers wrap and floats round.
uint64_t encode(const c10::Scalar& number, DType dtype);

// Raises PyTorch's overflow error unless `dtype` can hold `number`.
void check_fits(const c10::Scalar& number, DType dtype);

// The least and greatest values of a real type; the infinities for floats.
c10::Scalar lowest(DType dtype);
c10::Scalar highest(DType dtype);

}  // namespace torchtpu::ir
