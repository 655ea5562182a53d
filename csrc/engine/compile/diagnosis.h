// Says why a program is new: how it differs from the nearest earlier one.
#pragma once

#include "engine/compile/program_cache.h"

namespace torchtpu::engine {

// Counts a hit. For a new program it posts a notice if one is wanted, and once a warning if a loop keeps compiling.
// Gives the program.
ProgramPtr note_program(const Plan& plan, ProgramCache::Found found);

void forget_diagnoses();

}  // namespace torchtpu::engine
