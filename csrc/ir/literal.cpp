#include "ir/literal.h"

#include <c10/util/TypeCast.h>

#include <cstring>
#include <limits>

namespace torchtpu::ir {
namespace {

// Calls `visit` with a zero of the C++ type of a real `dtype`.
template <class Visit>
auto with_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Bool: return visit(bool{});
    case DType::Char: return visit(int8_t{});
    case DType::Short: return visit(int16_t{});
    case DType::Int: return visit(int32_t{});
    case DType::Long: return visit(int64_t{});
    case DType::Byte: return visit(uint8_t{});
    case DType::UInt16: return visit(uint16_t{});
    case DType::UInt32: return visit(uint32_t{});
    case DType::UInt64: return visit(uint64_t{});
    case DType::Float8_e4m3fn: return visit(c10::Float8_e4m3fn{});
    case DType::Float8_e4m3fnuz: return visit(c10::Float8_e4m3fnuz{});
    case DType::Float8_e5m2: return visit(c10::Float8_e5m2{});
    case DType::Float8_e5m2fnuz: return visit(c10::Float8_e5m2fnuz{});
    case DType::Half: return visit(c10::Half{});
    case DType::BFloat16: return visit(c10::BFloat16{});
    case DType::Float: return visit(float{});
    case DType::Double: return visit(double{});
    default: TORCH_INTERNAL_ASSERT(false, "expected a real element type, got ", dtype);
  }
}

template <class T>
T cast(const c10::Scalar& number) {
  if (number.isFloatingPoint()) return c10::convert<T>(number.toDouble());
  if (number.isComplex()) return c10::convert<T>(number.toComplexDouble());
  if (number.type() == DType::UInt64) return c10::convert<T>(number.toUInt64());
  return c10::convert<T>(number.toLong());
}

}  // namespace

uint64_t encode(const c10::Scalar& number, DType dtype) {
  return with_type(dtype, [&]<class T>(T) {
    const T value = cast<T>(number);
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    return bits;
  });
}

void check_fits(const c10::Scalar& number, DType dtype) {
  if (is_complex(dtype)) return;
  with_type(dtype, [&]<class T>(T) { number.to<T>(); });
}

c10::Scalar lowest(DType dtype) {
  if (is_float(dtype)) return -std::numeric_limits<double>::infinity();
  return with_type(dtype, []<class T>(T) { return c10::Scalar(std::numeric_limits<T>::lowest()); });
}

c10::Scalar highest(DType dtype) {
  if (is_float(dtype)) return std::numeric_limits<double>::infinity();
  return with_type(dtype, []<class T>(T) { return c10::Scalar(std::numeric_limits<T>::max()); });
}

}  // namespace torchtpu::ir
