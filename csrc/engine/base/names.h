// Names of ops and of users' lines, which calls refer to without owning them.
#pragma once

#include <string_view>

namespace torchtpu::engine {

// A copy of `text` that lasts as long as the process. Equal texts give one pointer.
const char* intern(std::string_view text);

}  // namespace torchtpu::engine
