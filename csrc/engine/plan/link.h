// Joins a plan's calls into the one Function that is compiled, and packs the scalars that it takes.
#pragma once

#include <array>

#include "engine/plan/plan.h"

namespace torchtpu::engine {

// The plan's scalars as 32-bit words, for one upload.
std::vector<uint32_t> pack(const Plan& plan);

// The last result of a program with checks has a pair for each: -1 if it held, and else 0 and the offending number.
using CheckReport = std::vector<std::array<int64_t, 2>>;

// The program takes the plan's inputs and then, unless all are `specialized` as constants, its packed scalars.
// It gives the plan's outputs and then, if there are checks, a CheckReport.
ir::FunctionPtr link(const Plan& plan, const std::vector<bool>& specialized);

}  // namespace torchtpu::engine
