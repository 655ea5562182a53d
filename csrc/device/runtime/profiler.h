// The device's part of torch.profiler.
#pragma once

#include <string>

namespace torchtpu::device {

// What the plugin's own profiler gave for the last profile, if it has one.
std::string last_plugin_trace();

// For tests: the path of a plugin whose profiler is driven in place of the running one's.
void set_profiled_plugin(std::string path);

}  // namespace torchtpu::device
