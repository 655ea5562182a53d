#include <pybind11/functional.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "bindings/python.h"
#include "device/aten/sparse.h"
#include "device/capture/loop.h"
#include "device/dispatch/registration.h"

namespace torchtpu::bindings {
namespace {

// The dispatcher carries dtypes and their like as integers, and only the schema tells them apart.
py::object to_python(const c10::IValue& value, const c10::Argument& parameter) {
  c10::TypePtr type = parameter.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return py::none();
  switch (type->kind()) {
    case c10::TypeKind::ScalarTypeType: return py::cast(value.toScalarType());
    case c10::TypeKind::MemoryFormatType: return py::cast(value.toMemoryFormat());
    case c10::TypeKind::LayoutType:  // Not every version of PyTorch has a caster for it.
      return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
    default: return torch::jit::toPyObject(value);
  }
}

void flatten(py::handle result, std::vector<at::Tensor>& tensors) {
  if (py::isinstance<py::tuple>(result) || py::isinstance<py::list>(result)) {
    for (const py::handle item : result) flatten(item, tensors);
  } else {
    tensors.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
  }
}

py::object call(py::handle function, const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  py::list positional;
  const py::dict keywords;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    py::object argument = to_python(arguments[i], parameter);
    if (parameter.kwarg_only()) {
      keywords[parameter.name().c_str()] = argument;
    } else {
      positional.append(argument);
    }
  }
  auto result =
      py::reinterpret_steal<py::object>(PyObject_Call(function.ptr(), py::tuple(positional).ptr(), keywords.ptr()));
  if (!result) {
    python_error error;
    error.persist();
    throw std::move(error);
  }
  return result;
}

void register_decomposition(const std::string& name, const std::string& overload, const py::function& function) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  // Never released: kernels outlive the interpreter.
  const py::handle kept = function.inc_ref();
  device::register_decomposition(op, [op, kept](const std::vector<c10::IValue>& arguments) {
    const py::gil_scoped_acquire gil;
    const py::object result = call(kept, op.schema(), arguments);
    std::vector<at::Tensor> tensors;
    if (!op.schema().returns().empty()) flatten(result, tensors);
    return tensors;
  });
}

void register_sparse_kernels(const py::dict& functions) {
  std::map<std::string, device::SparseKernel> kernels;
  for (const auto& [name, function] : functions) {
    kernels[name.cast<std::string>()] = [kept = function.inc_ref()](const c10::FunctionSchema& schema,
                                                                    std::span<const c10::IValue> arguments) {
      const py::gil_scoped_acquire gil;
      const py::object result = call(kept, schema, arguments);
      return result.is_none() ? std::nullopt : std::optional(result.cast<at::Tensor>());
    };
  }
  device::register_sparse_kernels(kernels);
}

}  // namespace

void bind_decompositions(py::module_& module) {
  module.def("register_decomposition", torch::wrap_pybind_function(register_decomposition));
  module.def("register_sparse_kernels", torch::wrap_pybind_function(register_sparse_kernels));
  module.def("while_loop", torch::wrap_pybind_function(device::while_loop));
}

}  // namespace torchtpu::bindings
