#include "engine/calls/call.h"

namespace torchtpu::engine {

void set_stage(const Calls& calls, Array::Stage stage) {
  for (const Call& call : calls) {
    for (const ArrayPtr& output : call.outputs) output->stage = stage;
  }
}

void mark_results(std::span<const Call> calls) {
  for (const Call& call : calls) {
    for (const ArrayPtr& input : call.inputs) input->scratch = {};
  }
  for (const Call& call : calls) {
    for (const ArrayPtr& output : call.outputs) output->scratch = {.is_marked = true};
  }
}

void mark_lost(const Call& call, const Taint& taint) {
  const ValidityPtr validity = validity_of(taint, /*is_lost=*/true);
  for (const ArrayPtr& output : call.outputs) {
    output->validity = validity;
    output->stage = Array::Stage::Submitted;
  }
}

void replace_arrays(Calls& calls, Replacements replacements) {
  for (Call& call : calls) {
    for (ArrayList* arrays : {&call.inputs, &call.outputs}) {
      for (ArrayPtr& array : *arrays) {
        if (const auto found = replacements.find(array.get()); found != replacements.end()) array = found->second;
      }
    }
  }
}

std::string describe(const CallSite& site) {
  return c10::str(site.op, "()", site.source.line ? " at " : "", site.source.line ? site.source.line : "");
}

OpContext& op_context() {
  thread_local OpContext current;
  return current;
}

}  // namespace torchtpu::engine
