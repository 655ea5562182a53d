// Says why a program is new: how it differs from the nearest earlier one.
#pragma once

#include "engine/catalog.h"

namespace torchtpu::engine {

// To be called for each program that is compiled. Posts a notice if one is wanted, and once a warning if a loop keeps
// compiling.
void diagnose(const Plan& plan, const Program& program);

void forget_diagnoses();

}  // namespace torchtpu::engine
