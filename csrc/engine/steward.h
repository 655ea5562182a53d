// The thread that moves collectives along while the host is busy or asleep.
#pragma once

#include "peers/liaison.h"

namespace torchtpu::engine {

// This process's liaison, which is made if there is none for `rank`. It lives while a team holds it.
std::shared_ptr<peers::Liaison> liaison_for(int rank, const std::string& host);

void wake_steward();

}  // namespace torchtpu::engine
