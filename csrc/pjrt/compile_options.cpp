#include "pjrt/compile_options.h"

#include <cstdint>

namespace torchtpu::pjrt {
namespace {

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(uint64_t number, int64_t value) { return varint(number << 3) + varint(value); }

std::string field(uint64_t number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string override_option(const std::string& name, const std::string& value) {
  return field(/*env_option_overrides*/ 7, field(/*key*/ 1, name) + field(/*value*/ 2, value));
}

std::string override_flag(const std::string& name, bool value) {
  return override_option(name, field(/*bool_field*/ 2, value));
}

}  // namespace

std::string compile_options(bool for_cpu) {
  std::string own;
  if (for_cpu) {
    // Otherwise barriers are dropped before the last search for common subexpressions, which undoes recomputation.
    own = override_option("xla_disable_hlo_passes", field(/*string_field*/ 1, "cse_barrier_expander")) +
          override_option("xla_cpu_prefer_vector_width", field(/*int_field*/ 3, 512));
  }
  const std::string build =
      field(/*device_ordinal*/ 1, -1) + field(/*num_replicas*/ 4, 1) + field(/*num_partitions*/ 5, 1);
  return field(/*executable_build_options*/ 3, build) + field(/*compile_portable_executable*/ 4, 1) + own +
         // Otherwise max and min drop NaN.
         override_flag("xla_cpu_enable_fast_min_max", false) +
         // Otherwise a rounding to bfloat16 is skipped when a conversion to float32 follows it.
         override_flag("xla_allow_excess_precision", false);
}

}  // namespace torchtpu::pjrt
