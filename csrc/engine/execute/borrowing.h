// Lets a training step run a sibling's program, so that logging the loss now and then costs no compile.
//
// A step that is cut by a read still has its gradients held, and one that is cut after `zero_grad()` has not. That
// makes two programs of one computation, which are siblings. To give the gradients always would keep a second copy of
// the model on the device.
//
// The invariant: borrowing changes no value, no error and no collective, only when work is done.
// - The lender has the borrower's computation and constants, so each result that it gives is the borrower's own.
// - No input that is still needed is donated, whatever the lender's interface says.
// - What the lender does not give is left to copies of the calls, which run if something asks for it and report no
//   check again. They share only inputs and outputs with the step, so it can fail and be split like any segment.
// - A segment with a collective never borrows, since a copy would run it on one rank alone.
#pragma once

#include "engine/compile/program_cache.h"

namespace torchtpu::engine {

// The host is about to wait for `array`, or for everything if that is null.
struct HostRead {
  const Array* array = nullptr;
};

// A well-used sibling that gives all the plan's outputs. Failing that, and only for a `read`, one that gives what is
// read. Null if there is none, or if the plan has a program of its own.
ProgramPtr find_lender(ProgramCache& programs, const Plan& plan, std::optional<HostRead> read);

// Fits `plan`, which must be the latest plan and that of `segment`, to `lender`. Gives the calls for what that lacks.
Calls borrow(const Program& lender, Calls& segment, Plan& plan);

}  // namespace torchtpu::engine
