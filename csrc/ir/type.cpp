#include "ir/type.h"

#include <algorithm>
#include <numeric>

namespace torchtpu::ir {

std::string_view element_name(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "i1";
    case DType::Char: return "i8";
    case DType::Short: return "i16";
    case DType::Int: return "i32";
    case DType::Long: return "i64";
    case DType::Byte: return "ui8";
    case DType::UInt16: return "ui16";
    case DType::UInt32: return "ui32";
    case DType::UInt64: return "ui64";
    case DType::Float8_e4m3fn: return "f8E4M3FN";
    case DType::Float8_e4m3fnuz: return "f8E4M3FNUZ";
    case DType::Float8_e5m2: return "f8E5M2";
    case DType::Float8_e5m2fnuz: return "f8E5M2FNUZ";
    case DType::Half: return "f16";
    case DType::BFloat16: return "bf16";
    case DType::Float: return "f32";
    case DType::Double: return "f64";
    case DType::ComplexFloat: return "complex<f32>";
    case DType::ComplexDouble: return "complex<f64>";
    default: return "";
  }
}

DType unsigned_type(int64_t bytes) {
  switch (bytes) {
    case 1: return DType::Byte;
    case 2: return DType::UInt16;
    case 4: return DType::UInt32;
    case 8: return DType::UInt64;
    default: TORCH_INTERNAL_ASSERT(false, "no integer type is ", bytes, " bytes wide");
  }
}

Dims range(int64_t first, int64_t last) {
  Dims dims(std::max<int64_t>(last - first, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

Dims with(Dims dims, int64_t dim, int64_t value) {
  dims[dim] = value;
  return dims;
}

Dims take(const Dims& dims, const Dims& positions) {
  Dims taken;
  for (const int64_t position : positions) {
    TORCH_INTERNAL_ASSERT(position >= 0 && position < std::ssize(dims), "no dimension ", position, " in ", dims);
    taken.push_back(dims[position]);
  }
  return taken;
}

Dims complement(int64_t rank, const Dims& dims) {
  Dims rest;
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (std::ranges::find(dims, dim) == dims.end()) rest.push_back(dim);
  }
  return rest;
}

Dims Type::stored_shape() const {
  Dims stored = shape;
  while (stored.size() > 2 && stored.back() == 1) stored.pop_back();
  return stored;
}

Dims inverse(const Dims& permutation) {
  Dims inverted(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverted[permutation[i]] = i;
  return inverted;
}

Dims join(Dims first, const Dims& second) {
  first.append(second.begin(), second.end());
  return first;
}

}  // namespace torchtpu::ir
