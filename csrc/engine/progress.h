// The thread that moves the queues along while the host is busy or asleep: after a compile, a transfer or a launch that
// something has waited for, and on news from other ranks.
#pragma once

#include "peers/coordinator.h"

namespace torchtpu::engine {

// This process's coordinator, which is made if there is none for `rank`. It lives while a communicator holds it.
std::shared_ptr<peers::Coordinator> coordinator_for(int rank, const std::string& host);

// It takes no queue's lock, so any thread may call it at any time.
void wake_progress_thread();

}  // namespace torchtpu::engine
