// Storages that have a copy in another process. On the CPU and on CUDA the two would be one, so a write gets a warning.
#pragma once

#include <c10/core/Storage.h>

namespace torchtpu::device {

// Comes before each write. One warning stands for all the storages that have been sent or received so far.
void warn_if_sent(const c10::Storage& storage);

}  // namespace torchtpu::device
