// The engine's spans as the activities of PyTorch's profiler.
#pragma once

#include <IActivityProfiler.h>

#include "engine/calls/timeline.h"

namespace torchtpu::device {

// `find` gives the host's activity for a correlation. The activities stay in `buffer`; `logger` only points to them.
void log_activities(std::vector<engine::Span> spans, const libkineto::getLinkedActivityCallback& find, int64_t start,
                    libkineto::CpuTraceBuffer& buffer, libkineto::ActivityLogger& logger);

}  // namespace torchtpu::device
