// Pinned host memory. PJRT stages each transfer itself, so this is ordinary aligned memory that remembers its kind.
#pragma once

#include <c10/core/Allocator.h>

namespace torchtpu::device {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

}  // namespace torchtpu::device
