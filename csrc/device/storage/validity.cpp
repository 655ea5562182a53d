#include "device/storage/validity.h"

#include "device/runtime/scope.h"
#include "device/storage/access.h"
#include "device/storage/memo.h"
#include "engine/base/lru.h"
#include "engine/calls/dataflow.h"
#include "engine/engine.h"
#include "ir/ops.h"

namespace torchtpu::device {
namespace {

thread_local Assertions* current_assertions = nullptr;

// An alias of the first of `arrays`, which is invalid if any of the first `counted` is. With 0 it is always valid.
engine::ArrayPtr alias_with_validity(engine::ArrayList arrays, uint32_t counted) {
  ir::Hash key = ir::Hash().add(counted);
  for (const engine::ArrayPtr& array : arrays) key.add(array->type.dtype).add(array->type.shape);
  const auto make = [&] {
    std::vector<ir::Type> types;
    for (const engine::ArrayPtr& array : arrays) types.push_back(array->type);
    engine::Dataflow dataflow{.parts = {{.operand_count = counted}}, .results = {0}};
    for (size_t i = 0; i < counted; ++i) dataflow.operands.push_back(engine::Dataflow::input(i));
    return with_dataflow(ir::make_function(types, [](const ir::Values& in) { return ir::Values{in[0]}; }),
                         std::move(dataflow));
  };
  return call_helper(arrays[0]->device, "alias", key, make, arrays);
}

}  // namespace

void make_depend(const at::Tensor& tensor, const at::Tensor& source) {
  if (tensor.numel() == 0 || source.numel() == 0 || tensor.device() != source.device()) return;
  run_as_op(tensor.device().index(), false,
            [&] { write(tensor, alias_with_validity({read(tensor), read(source)}, 2)); });
}

at::Tensor valid_unless(bool used, const at::Tensor& tensor) {
  if (tensor.numel() == 0) return tensor;
  return new_tensor(tensor.device().index(), dense_meta_of(tensor), alias_with_validity({read(tensor)}, used));
}

void expect_valid(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  run_as_wait([&] { engine::queue_of(tensor.device().index()).expect_valid(read(tensor)); });
}

Assertions::Assertions(const char* op) : outer_(std::exchange(current_assertions, this)), op_(op) {
  if (outer_ && outer_->trace_ == trace_) op_ = outer_->op_;
}

Assertions::~Assertions() { current_assertions = outer_; }

Assertions* Assertions::current() {
  return current_assertions && current_assertions->trace_ == engine::Trace::current() ? current_assertions : nullptr;
}

void Assertions::record(c10::DeviceIndex device, engine::Call&& call) {
  static auto& memo = *new engine::Lru<ir::FunctionPtr>(1 << 8);
  call.function = *memo.find_or_make(call.function->hash(), [&] {
    return ir::make_function(call.function->inputs(), [&](const ir::Values& in) {
      ir::Builder& builder = ir::Builder::current();
      ir::Values scalar_args;
      for (const ir::ScalarArg& arg : call.function->scalar_args()) scalar_args.push_back(builder.scalar_arg(arg));
      builder.call(*call.function, in, scalar_args);
      return ir::Values{ir::constant(ir::DType::Bool, true)};
    });
  });
  call.site.op = op_;
  flags_.push_back(std::move(engine::record(device, std::move(call))[0]));
}

void Assertions::expect_held() const {
  for (const engine::ArrayPtr& flag : flags_) engine::queue_of(flag->device).expect_valid(flag);
}

engine::ArrayPtr Assertions::guard(engine::ArrayPtr result) const {
  engine::ArrayList arrays{std::move(result)};
  for (const engine::ArrayPtr& flag : flags_) {
    if (flag->device == arrays[0]->device) arrays.push_back(flag);
  }
  const auto count = static_cast<uint32_t>(arrays.size());
  return count == 1 ? arrays[0] : alias_with_validity(std::move(arrays), count);
}

}  // namespace torchtpu::device
