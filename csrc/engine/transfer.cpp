#include "engine/transfer.h"

#include "engine/queue.h"
#include "engine/rehearsal.h"
#include "engine/runtime.h"
#include "engine/trace.h"

namespace torchtpu::engine {
namespace {

PJRT_Buffer_Type buffer_type(ir::DType dtype) {
  using ir::DType;
  switch (dtype) {
    case DType::Bool: return PJRT_Buffer_Type_PRED;
    case DType::Char: return PJRT_Buffer_Type_S8;
    case DType::Short: return PJRT_Buffer_Type_S16;
    case DType::Int: return PJRT_Buffer_Type_S32;
    case DType::Long: return PJRT_Buffer_Type_S64;
    case DType::Byte: return PJRT_Buffer_Type_U8;
    case DType::UInt16: return PJRT_Buffer_Type_U16;
    case DType::UInt32: return PJRT_Buffer_Type_U32;
    case DType::UInt64: return PJRT_Buffer_Type_U64;
    case DType::Float8_e4m3fn: return PJRT_Buffer_Type_F8E4M3FN;
    case DType::Float8_e4m3fnuz: return PJRT_Buffer_Type_F8E4M3FNUZ;
    case DType::Float8_e5m2: return PJRT_Buffer_Type_F8E5M2;
    case DType::Float8_e5m2fnuz: return PJRT_Buffer_Type_F8E5M2FNUZ;
    case DType::Half: return PJRT_Buffer_Type_F16;
    case DType::BFloat16: return PJRT_Buffer_Type_BF16;
    case DType::Float: return PJRT_Buffer_Type_F32;
    case DType::Double: return PJRT_Buffer_Type_F64;
    case DType::ComplexFloat: return PJRT_Buffer_Type_C64;
    case DType::ComplexDouble: return PJRT_Buffer_Type_C128;
    default: TORCH_CHECK_TYPE(false, "the tpu device does not support ", dtype);
  }
}

}  // namespace

pjrt::Buffer upload_buffer(c10::DeviceIndex device, const ir::Type& type, const void* data, ir::Dims strides) {
  const ir::Dims shape = type.stored_shape();
  if (!strides.empty()) strides.resize(shape.size());
  for (int64_t& stride : strides) stride *= ir::item_size(type.dtype);
  return client().upload(client().devices()[device], data, buffer_type(type.dtype), shape, strides);
}

ValuePtr upload(c10::DeviceIndex device, const ir::Type& type, const void* data, const ir::Dims& strides) {
  Trace::forbid();
  ValuePtr value = c10::make_intrusive<Value>(type, device);
  Queue& queue = Queue::of(device);
  queue.note_upload(type.bytes());
  if (is_rehearsing_without_data() && is_too_large_to_rehearse(type)) {
    make_placeholder(*value, "an upload");
    return value;
  }
  for (bool is_retry = false; !value->buffer; is_retry = true) {
    try {
      value->settle(upload_buffer(device, type, data, strides), "an upload");
    } catch (const pjrt::Error& error) {
      if (is_retry || !error.is_out_of_memory()) raise(device, error, "a copy to the tpu device failed");
      // Pending and running programs hold buffers that no tensor needs any more.
      queue.flush();
      queue.drain();
    }
  }
  return value;
}

bool is_out_of_memory(const std::exception& error) {
  const auto* from_plugin = dynamic_cast<const pjrt::Error*>(&error);
  return from_plugin && from_plugin->is_out_of_memory();
}

void raise(c10::DeviceIndex device, const std::exception& error, const std::string& context) {
  TORCH_CHECK_WITH(OutOfMemoryError, !is_out_of_memory(error), context, ": ", error.what(), describe_residents(device));
  TORCH_CHECK(false, context, ": ", error.what());
}

}  // namespace torchtpu::engine
