#include "engine/transfer.h"

#include <cstring>
#include <shared_mutex>

#include "engine/queue.h"
#include "engine/rehearsal.h"
#include "engine/runtime.h"
#include "engine/timeline.h"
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

// Keeps a value's buffer from being replaced while it is read outside the queue's lock.
std::shared_mutex& buffer_mutex() {
  static auto& instance = *new std::shared_mutex;
  return instance;
}

// Copies the corner of `shape` from one row-major array to another.
void copy_corner(c10::IntArrayRef shape, int64_t item, const std::byte* from, c10::IntArrayRef from_shape,
                 std::byte* to, c10::IntArrayRef to_shape) {
  const int64_t from_row = c10::multiply_integers(from_shape.slice(1)) * item;
  const int64_t to_row = c10::multiply_integers(to_shape.slice(1)) * item;
  if (from_shape.slice(1) == shape.slice(1) && to_shape.slice(1) == shape.slice(1)) {
    std::memcpy(to, from, shape[0] * to_row);
    return;
  }
  for (int64_t row = 0; row < shape[0]; ++row) {
    copy_corner(shape.slice(1), item, from + row * from_row, from_shape.slice(1), to + row * to_row, to_shape.slice(1));
  }
}

void download_into(const Value& value, std::span<std::byte> host, const ir::Dims& host_shape) {
  const ir::Dims exact = value.type.stored_shape();
  const ir::Dims& stored = value.padded_shape.empty() ? exact : value.padded_shape;
  if (stored == host_shape) return value.buffer.read(host, stored.size());
  const int64_t item = ir::item_size(value.type.dtype);
  std::vector<std::byte> whole(ir::product(stored) * item);
  value.buffer.read(whole, stored.size());
  copy_corner(exact, item, whole.data(), stored, host.data(), host_shape);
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
  const Stopwatch watch(Track::Transfers, "Memcpy HtoD", type.bytes());
  for (bool is_retry = false; !value->buffer; is_retry = true) {
    try {
      value->settle(upload_buffer(device, type, data, strides), "an upload");
    } catch (const pjrt::Error& error) {
      if (is_retry || !error.is_out_of_memory()) raise(device, error, "a copy to the tpu device failed");
      // Pending and running programs hold buffers that no tensor needs any more.
      queue.flush("a lack of memory");
      queue.drain();
    }
  }
  return value;
}

void download(const Value& value, std::span<std::byte> host, std::unique_lock<std::mutex>& lock) {
  const std::shared_lock reading(buffer_mutex());
  lock.unlock();
  const Stopwatch watch(Track::Transfers, "Memcpy DtoH", value.type.bytes());
  download_into(value, host, value.type.stored_shape());
}

void repad(Value& value, const ir::Dims& padded_shape) {
  const ir::Type type{value.type.dtype, padded_shape.empty() ? value.type.stored_shape() : padded_shape};
  const Stopwatch watch(Track::Transfers, "padding, by way of the host", type.bytes());
  // NaN and -1, so that a missing mask shows in any test.
  std::vector<std::byte> host(type.bytes(), type.dtype == ir::DType::Bool ? std::byte{1} : std::byte{0xFF});
  download_into(value, host, type.shape);
  pjrt::Buffer buffer = upload_buffer(value.device, type, host.data());
  const std::unique_lock writing(buffer_mutex());
  std::swap(value.buffer, buffer);
  value.padded_shape = padded_shape;
}

bool is_out_of_memory(const std::exception& error) {
  const auto* from_plugin = dynamic_cast<const pjrt::Error*>(&error);
  return from_plugin && from_plugin->is_out_of_memory();
}

void raise(c10::DeviceIndex device, const std::exception& error, const std::string& context,
           const std::string& details) {
  TORCH_CHECK_WITH(OutOfMemoryError, !is_out_of_memory(error), context, ": ", error.what(), details,
                   describe_residents(device));
  TORCH_CHECK(false, context, ": ", error.what(), details);
}

}  // namespace torchtpu::engine
