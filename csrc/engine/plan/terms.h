// Merges the interfaces and the specialized scalar arguments of ranks whose plans have one computation. Each rank
// encodes its own as the terms of its proposal, such that their elementwise maximum describes a program that suits all.
#pragma once

#include "engine/plan/plan.h"
#include "peers/mailbox.h"

namespace torchtpu::engine {

peers::Words terms_of(const Plan& plan, const std::vector<bool>& specialized);

// Has `plan` give each result that any rank holds, and donate only what all ranks donate alike. Gives the scalar
// arguments to specialize: those that all ranks would, alike.
std::vector<bool> accept_terms(Plan& plan, const peers::Words& terms);

}  // namespace torchtpu::engine
