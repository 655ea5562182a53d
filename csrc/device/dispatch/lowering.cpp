#include "device/dispatch/lowering.h"

#include <algorithm>

#include "device/dispatch/decomposition.h"
#include "device/dispatch/inferred_meta.h"
#include "device/storage/access.h"
#include "device/storage/memo.h"
#include "engine/base/settings.h"
#include "ir/emit/tpu_limits.h"

namespace torchtpu::device {
namespace {

constexpr size_t kMemoisedSignatures = 1 << 15;

std::vector<lower::Operand> describe_operands(const Implementation& implementation, const Arguments& arguments,
                                              const Signature& signature) {
  std::vector<lower::Operand> operands;
  for (const c10::IValue* value : signature.operands) {
    if (value->isTensor()) {
      operands.push_back({meta_of(value->toTensor()), !is_tpu(value->toTensor())});
      continue;
    }
    // The CPU treats a number in place of a tensor as a tensor, and checks the range of any other.
    const auto index = static_cast<size_t>(std::ranges::find(arguments, value) - arguments.begin());
    const std::string name = index < arguments.size() ? implementation.op.schema().arguments()[index].name() : "";
    operands.push_back({.meta = {value->toScalar().type()},
                        .on_host = true,
                        .is_one = value->isInt() && value->toInt() == 1,
                        .wraps = name == "self" || name == "other"});
  }
  return operands;
}

std::vector<lower::Argument> describe_arguments(const lower::Rule& rule, const Arguments& arguments,
                                                const Signature& signature, lower::Context& context) {
  size_t next = 0;
  const auto is_next = [&](const c10::IValue& value) {
    return next < signature.operands.size() && signature.operands[next] == &value;
  };
  const auto take_operand = [&](const c10::IValue& value) {
    return is_next(value) ? lower::Tensor(&context, next++) : lower::Tensor();
  };
  std::vector<lower::Argument> described;
  for (const c10::IValue* value : arguments) {
    lower::Argument& argument = described.emplace_back();
    if (const lower::Tensor operand = take_operand(*value); operand.defined()) {
      argument = operand;
    } else if (rule.paddings == described.size() - 1) {
      auto& paddings = argument.emplace<lower::Paddings>(ir::Dims(value->toDimVector()));
      for (const c10::IValue& item : value->toListRef()) paddings.amounts.push_back(take_operand(item));
    } else if (value->isScalar()) {
      argument = value->toScalar();
    } else if (value->isString()) {
      argument = value->toStringRef();
    } else if (value->isTensorList() || value->isOptionalTensorList() ||
               (value->isList() && std::ranges::any_of(value->toListRef(), is_next))) {
      auto& tensors = argument.emplace<lower::Tensors>();
      for (const c10::IValue& item : value->toListRef()) tensors.push_back(take_operand(item));
    } else if (value->isDoubleList()) {
      argument = value->toDoubleVector();
    } else if (value->isList()) {
      auto& numbers = argument.emplace<ir::Dims>();
      for (const c10::IValue& item : value->toListRef()) numbers.push_back(item.toScalar().toLong());
    }
  }
  return described;
}

// Raises `error` again, as the first of these types that it has, with the op's name before its message.
template <class Type, class... Others>
[[noreturn]] void raise_in(const std::string& op, const c10::Error& error) {
  if constexpr (sizeof...(Others) > 0) {
    if (!dynamic_cast<const Type*>(&error)) raise_in<Others...>(op, error);
  }
  throw Type({__func__, __FILE__, __LINE__}, op + "(): " + error.msg());
}

lower::Lowered run_rule(const Implementation& implementation, const Arguments& arguments, const Signature& signature,
                        lower::InferredMeta inferred) {
  const bool convolves = implementation.op.schema().name().starts_with("aten::convolution");
  const ir::Precision precision = convolves ? signature.precisions.convolution : signature.precisions.matmul;
  try {
    lower::Context context(describe_operands(implementation, arguments, signature), std::move(inferred), precision,
                           engine::targets_tpu != 0);
    const lower::Outputs outputs =
        implementation.rule->lower(describe_arguments(*implementation.rule, arguments, signature, context));
    return std::move(context).finish(outputs);
  } catch (const c10::Error& error) {
    raise_in<c10::IndexError, c10::ValueError, c10::TypeError, c10::NotImplementedError, c10::Error>(
        implementation.name, error);
  }
}

// A Python float does not ask for it, though PyTorch may have wrapped it in a tensor of that type.
bool asks_for_float64(const Signature& signature, const lower::Lowered& lowered) {
  const auto is_given = [](const c10::IValue* operand) {
    return operand->isTensor() && operand->toTensor().scalar_type() == at::kDouble &&
           !operand->toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  };
  const auto is_made = [](const std::optional<lower::TensorMeta>& meta) { return meta && meta->dtype == at::kDouble; };
  return std::ranges::any_of(signature.operands, is_given) || std::ranges::any_of(lowered.outputs, is_made) ||
         c10::get_default_dtype_as_scalartype() == at::kDouble;
}

}  // namespace

std::shared_ptr<const Memoised> lowered_for(const Implementation& implementation, const Arguments& arguments,
                                            const Signature& signature) {
  static auto& memo = *new Memo<Memoised>(kMemoisedSignatures);
  return memo.find_or_make(implementation.name.c_str(), signature.hash, [&] {
    lower::InferredMeta inferred = infer_meta(implementation, arguments);
    lower::Lowered lowered = implementation.rule ? run_rule(implementation, arguments, signature, std::move(inferred))
                                                 : trace_decomposition(implementation, arguments, signature, inferred);
    const bool suits_tpu = !lowered.function || ir::suits_tpu(*lowered.function, asks_for_float64(signature, lowered));
    return Memoised{std::move(lowered), suits_tpu};
  });
}

}  // namespace torchtpu::device
