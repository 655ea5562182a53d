// The type of a value: an element type and a static shape.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

#include <cstdint>
#include <string_view>

namespace torchtpu::ir {

using DType = c10::ScalarType;
using Dims = c10::SmallVector<int64_t, 5>;

inline int64_t product(const Dims& dims) { return c10::multiply_integers(dims); }
inline int64_t item_size(DType dtype) { return static_cast<int64_t>(c10::elementSize(dtype)); }
inline bool is_float(DType dtype) { return c10::isFloatingType(dtype); }
inline bool is_complex(DType dtype) { return c10::isComplexType(dtype); }
inline bool is_integer(DType dtype) { return c10::isIntegralType(dtype, /*includeBool=*/false); }
inline bool is_inexact(DType dtype) { return is_float(dtype) || is_complex(dtype); }

// StableHLO's name for an element type, or an empty string if it has none.
std::string_view element_name(DType dtype);

// The unsigned integer type that is `bytes` wide.
DType unsigned_type(int64_t bytes);

// first, first + 1, ..., last - 1.
Dims range(int64_t first, int64_t last);
inline Dims range(int64_t count) { return range(0, count); }

// The entries of `dims` at `positions`; with a permutation, the permuted list.
Dims take(const Dims& dims, const Dims& positions);

// The dimensions below `rank` that are not among `dims`, in order.
Dims complement(int64_t rank, const Dims& dims);

Dims inverse(const Dims& permutation);
Dims join(Dims first, const Dims& second);
Dims with(Dims dims, int64_t dim, int64_t value);

struct Type {
  DType dtype = DType::Undefined;
  Dims shape;

  int64_t rank() const { return std::ssize(shape); }
  int64_t numel() const { return product(shape); }
  int64_t bytes() const { return numel() * item_size(dtype); }
  // The shape of a buffer that holds it. A TPU tiles the last two dimensions, which goes badly if they are 1, as in
  // the kernel of a pointwise convolution.
  Dims stored_shape() const;
  bool operator==(const Type& other) const { return dtype == other.dtype && shape == other.shape; }
};

}  // namespace torchtpu::ir
