#include "ir/hash.h"

#include <fmt/format.h>

namespace torchtpu::ir {

std::string to_hex(const Hash& hash) { return fmt::format("{:016x}{:016x}", hash.high, hash.low); }

}  // namespace torchtpu::ir
