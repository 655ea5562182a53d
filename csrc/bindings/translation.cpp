// What a script for CUDA needs of PyTorch's own binaries. None of it happens unless the user asks for it.
#include <c10/core/Device.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <link.h>
#include <pybind11/functional.h>
#include <sys/mman.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <atomic>
#include <span>
#include <string_view>

#include "bindings/python.h"

namespace py = pybind11;

namespace torchtpu::bindings {
namespace {

// c10::Device::Device(const std::string&). Each name of a device passes through it, whichever function it was given to.
constexpr std::string_view kParser = "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

// It is told of each name that is translated, until it gives true.
std::function<bool()>& listener() {
  static auto& instance = *new std::function<bool()>;
  return instance;
}

void parse_device(c10::Device* device, const std::string& name) {
  new (device) c10::Device(name);
  if (!device->is_cuda()) return;
  *device = c10::Device(c10::kPrivateUse1, device->index());
  static std::atomic<bool> has_heard{false};
  if (!has_heard && PyGILState_Check()) has_heard = listener()();
}

// The entry of a library's global offset table through which it calls `symbol`, or null.
void** find_import(const dl_phdr_info& library, std::string_view symbol) {
  const std::span segments(library.dlpi_phdr, library.dlpi_phnum);
  const auto dynamic = std::ranges::find(segments, PT_DYNAMIC, &ElfW(Phdr)::p_type);
  // NOLINTBEGIN(performance-no-int-to-ptr): the loader gives addresses as numbers.
  const auto value_of = [&](int tag) {
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + dynamic->p_vaddr);
    while (entry->d_tag != tag && entry->d_tag != DT_NULL) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(value_of(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(value_of(DT_STRTAB));
  const std::span imports(reinterpret_cast<const ElfW(Rela)*>(value_of(DT_JMPREL)),
                          value_of(DT_PLTRELSZ) / sizeof(ElfW(Rela)));
  for (const auto& import : imports) {
    if (names + symbols[ELF64_R_SYM(import.r_info)].st_name == symbol)
      return reinterpret_cast<void**>(library.dlpi_addr + import.r_offset);
  }
  // NOLINTEND(performance-no-int-to-ptr)
  return nullptr;
}

void redirect_parser(std::string_view file) {
  struct Search {
    std::string_view file;
    void** entry = nullptr;
  } search{file};
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* data) {
    auto& search = *static_cast<Search*>(data);
    if (std::string_view(library->dlpi_name).ends_with(search.file)) search.entry = find_import(*library, kParser);
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  TORCH_CHECK(search.entry, "cannot translate CUDA with this build of PyTorch, as its ", file, " is linked otherwise");
  // A hardened build makes the table read-only once it is filled.
  char* page = reinterpret_cast<char*>(search.entry) - reinterpret_cast<uintptr_t>(search.entry) % getpagesize();
  TORCH_CHECK(mprotect(page, getpagesize(), PROT_READ | PROT_WRITE) == 0, "cannot translate CUDA, as ", file,
              " may not be changed in memory");
  *search.entry = reinterpret_cast<void*>(&parse_device);
}

// Wrappers around each function that takes a device would miss some, slow all of them, and confuse Dynamo and
// TorchScript, which know functions by identity. PyTorch has no hook in its parser, so its calls of that are
// redirected.
void read_cuda_as_tpu(std::function<bool()> listen) {
  listener() = std::move(listen);
  redirect_parser("libtorch_python.so");
  redirect_parser("libtorch_cpu.so");  // TorchScript's calls.
}

// As setattr, for a type that is written in C.
void set_type_attribute(const py::type& type, const py::str& name, const py::object& value) {
  auto& flags = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_flags;
  const auto immutable = flags & Py_TPFLAGS_IMMUTABLETYPE;
  flags &= ~immutable;
  const int status = PyObject_SetAttr(type.ptr(), name.ptr(), value.ptr());
  flags |= immutable;
  if (status != 0) throw py::error_already_set();
}

}  // namespace

void bind_translation(py::module_& module) {
  module.def("read_cuda_as_tpu", torch::wrap_pybind_function(read_cuda_as_tpu));
  module.def("choose_device", [](c10::DeviceIndex index) {
    c10::impl::getDeviceGuardImpl(c10::kPrivateUse1)->uncheckedSetDevice({c10::kPrivateUse1, index});
  });
  module.def("set_type_attribute", set_type_attribute);
}

}  // namespace torchtpu::bindings
