// What ranks that run the same calls can still differ in, as words whose maximum suits them all.
#pragma once

#include "engine/plan/plan.h"
#include "peers/mailbox.h"

namespace torchtpu::engine {

peers::Words terms_of(const Plan& plan, const std::vector<bool>& specialized);

// Has `plan` give what any rank holds and donate only what all can. Gives the scalar arguments that all bake to one
// array.
std::vector<bool> accept_terms(Plan& plan, const peers::Words& terms);

}  // namespace torchtpu::engine
