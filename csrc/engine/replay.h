// Runs a saved program apart from any tensor, to reproduce its failure.
#pragma once

#include <string>
#include <vector>

#include "ir/type.h"

namespace torchtpu::engine {

// Compiles `text` afresh, and launches it on zeros.
void replay(const std::string& text, const std::vector<ir::Type>& inputs, size_t result_count);

}  // namespace torchtpu::engine
