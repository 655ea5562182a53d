#include "device/dispatch/foreach.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <map>

#include "device/dispatch/call.h"
#include "device/dispatch/lowering.h"
#include "device/runtime/scope.h"
#include "device/storage/access.h"
#include "device/storage/memo.h"
#include "engine/calls/dataflow.h"

namespace torchtpu::device {
namespace {

using lower::ScalarSource;

// Whether `element` takes one item of each of the lists of `whole`, its other arguments, and then only defaults.
bool is_element_of(const c10::FunctionSchema& element, const c10::FunctionSchema& whole) {
  const std::vector<c10::Argument>& singles = element.arguments();
  const std::vector<c10::Argument>& lists = whole.arguments();
  if (singles.size() < lists.size() || element.returns().size() != 1) return false;
  for (size_t i = 0; i < singles.size(); ++i) {
    if (i >= lists.size()) {
      if (!singles[i].default_value()) return false;
    } else if (const auto list = lists[i].type()->cast<c10::ListType>()) {
      if (*list->getElementType() != *singles[i].type()) return false;
    } else if (*lists[i].type() != *singles[i].type() || lists[i].name() == "scalars") {
      return false;
    }
  }
  return true;
}

const at::Tensor* first_tensor(std::span<const c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensorList() && !argument.toListRef().empty()) return &argument.toListRef()[0].toTensor();
  }
  return nullptr;
}

// The length of the lists if they agree, and hold only tensors with elements on `device`. Otherwise 0.
size_t common_length(std::span<const c10::IValue> arguments, c10::Device device) {
  size_t length = 0;
  const auto is_plain = [&](const c10::IValue& item) {
    return !item.isTensor() ||
           (is_tpu(item.toTensor()) && item.toTensor().device() == device && item.toTensor().numel());
  };
  for (const c10::IValue& argument : arguments) {
    if (!argument.isList()) continue;
    const c10::ArrayRef<c10::IValue> items = argument.toListRef();
    if (items.empty() || (length && items.size() != length) || !std::ranges::all_of(items, is_plain)) return 0;
    length = items.size();
  }
  return length;
}

// One call reads everything before it writes anything, and a loop does not.
bool are_targets_apart(const Arguments& operands, size_t count) {
  ska::flat_hash_set<const c10::StorageImpl*> written(2 * count);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i]->isTensor()) continue;
    const at::Tensor& tensor = operands[i]->toTensor();
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    if (i >= count ? written.count(storage) : !written.insert(storage).second) return false;
    if (i < count && !tensor.is_non_overlapping_and_dense()) return false;
  }
  return true;
}

// Joins the Functions of several calls into one, over the operands of all. A number that several of them take becomes
// one scalar argument.
class Composition {
 public:
  explicit Composition(const Arguments& operands) {
    for (const c10::IValue* operand : operands) numbers_.emplace(operand, numbers_.size());
  }

  // Gives false if `part` needs an operand that the whole does not have.
  bool add(const lower::Lowered& part, const Arguments& operands) {
    ir::Values inputs;
    ir::Values scalar_args;
    for (const size_t input : part.inputs) {
      const size_t number = numbers_.at(operands[input]);
      if (!inputs_.contains(number)) {
        inputs_[number] = builder_.parameter(part.function->inputs()[inputs.size()]);
        whole.inputs.push_back(number);
      }
      inputs.push_back(inputs_[number]);
      dataflow_.operands.push_back(engine::Dataflow::input(inputs.back().node().attrs[0][0]));
    }
    for (ScalarSource source : part.scalar_args) {
      const ir::ScalarArg& arg = part.function->scalar_args()[scalar_args.size()];
      if (arg.is_random || !numbers_.count(operands[source.operand])) return false;
      source.operand = numbers_.at(operands[source.operand]);
      ir::Value& shared = scalar_args_[{source.operand, source.kind, arg.dtype, source.must_fit}];
      if (!shared.defined()) {
        shared = builder_.scalar_arg(arg);
        whole.scalar_args.push_back(source);
      }
      scalar_args.push_back(shared);
    }
    dataflow_.parts.push_back({part.function, static_cast<uint32_t>(inputs.size())});
    dataflow_.results.push_back(static_cast<int32_t>(results_.size()));
    results_.push_back(builder_.call(*part.function, inputs, scalar_args).at(0));
    return part.requirements.empty();
  }

  lower::Lowered finish() && {
    whole.function = with_dataflow(builder_.finish(results_), std::move(dataflow_));
    return std::move(whole);
  }

  lower::Lowered whole;

 private:
  ir::Builder builder_;
  ska::flat_hash_map<const c10::IValue*, size_t> numbers_;
  std::map<size_t, ir::Value> inputs_;
  std::map<std::tuple<size_t, ScalarSource::Kind, ir::DType, std::optional<ir::DType>>, ir::Value> scalar_args_;
  ir::Values results_;
  engine::Dataflow dataflow_;
};

}  // namespace

ForeachKernel::ForeachKernel(const c10::OperatorHandle& op, const std::vector<const Implementation*>& candidates)
    : whole_{op, op.schema().name().substr(std::size("aten::_") - 1), &rule_}, is_in_place_(op.schema().is_mutable()) {
  for (const Implementation* candidate : candidates) {
    if (!candidate->is_pointwise || !is_element_of(candidate->op.schema(), op.schema())) continue;
    element_ = candidate;
    rule_.is_operand = candidate->rule->is_operand;
  }
}

// Otherwise PyTorch's generic kernel calls the op on each tensor, and raises its errors. That too is one op to the
// queue, and so one launch in every mode.
void ForeachKernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                               torch::jit::Stack* stack) const {
  const auto run_generic = [&] { op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack); };
  const at::Tensor* first = first_tensor(std::span(*stack).last(op.schema().arguments().size()));
  if (!first || !is_tpu(*first)) return run_generic();
  run_as_op(first->device().index(), first->requires_grad(), [&] {
    if (!element_ || !run_as_one(*stack)) run_generic();
  });
}

bool ForeachKernel::run_as_one(torch::jit::Stack& stack) const {
  const std::span<const c10::IValue> given = std::span(stack).last(whole_.op.schema().arguments().size());
  const size_t count = common_length(given, first_tensor(given)->device());
  if (count == 0) return false;
  Arguments arguments;
  for (const c10::IValue& argument : given) arguments.push_back(&argument);
  const Signature signature(whole_, arguments);
  if (is_in_place_ && !are_targets_apart(signature.operands, count)) return false;

  static auto& memo = *new Memo<lower::Lowered>(1 << 10);
  const auto lowered = memo.find_or_make(whole_.name.c_str(), signature.hash, [&] { return compose(given, count); });
  if (!lowered->function) return false;
  std::vector<at::Tensor> outputs = call_for_tensors(*lowered, signature, whole_.name.c_str());
  for (const size_t target : lowered->assigned)
    signature.operands[target]->toTensor().unsafeGetTensorImpl()->bump_version();
  torch::jit::drop(stack, given.size());
  if (!is_in_place_) stack.emplace_back(std::move(outputs));
  return true;
}

lower::Lowered ForeachKernel::compose(std::span<const c10::IValue> given, size_t count) const {
  // Operands are told apart by their addresses, and the key does not say whether one list was given twice.
  std::vector<c10::IValue> copies;
  for (const c10::IValue& argument : given) copies.push_back(argument.isList() ? argument.toList().copy() : argument);
  Arguments arguments;
  for (const c10::IValue& copy : copies) arguments.push_back(&copy);
  Composition composition(Signature(whole_, arguments).operands);
  for (size_t i = 0; i < count; ++i) {
    Arguments items;
    for (const c10::Argument& parameter : element_->op.schema().arguments()) {
      if (items.size() < arguments.size()) {
        const c10::IValue* argument = arguments[items.size()];
        items.push_back(argument->isList() ? &argument->toListRef()[i] : argument);
      } else if (const std::optional<c10::IValue>& usual = parameter.default_value()) {
        items.push_back(&*usual);
      }
    }
    const Signature signature(*element_, items);
    const auto part = lowered_for(*element_, items, signature);
    const std::optional<lower::TensorMeta>& output = part->outputs[0];
    if (!output || output->numel() == 0 || !composition.add(*part, signature.operands)) return {};
    if (!is_in_place_) {
      composition.whole.outputs.push_back(output);
    } else if (output->type() == meta_of(items[0]->toTensor()).type()) {
      composition.whole.assigned.push_back(i);
    } else {
      return {};
    }
  }
  return std::move(composition).finish();
}

}  // namespace torchtpu::device
