// What is done with a program's StableHLO besides compiling it.
#pragma once

#include <string>

#include "engine/calls/call.h"

namespace torchtpu::engine {

// What a program is called in caches and bundles: a hash of its text and of the compile options.
ir::Hash program_name(std::string_view text);

// Writes a program that has failed to a file, and gives a line of a message that says so.
std::string save_failed(const std::string& text);
std::string save_failed(const Call& call, bool for_tpu);

// Writes it to TORCH_TPU_DUMP_DIR's `folder`. `number` orders the files.
void dump(const std::string& text, const ir::Hash& name, const std::string& folder, int number);

}  // namespace torchtpu::engine
