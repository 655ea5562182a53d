// The CPU plugin's package has no header for this interface, so the parts of version 0.2 that we use are laid out here.
#include "pjrt/host_call.h"

#include <array>
#include <cstdint>

namespace torchtpu::pjrt {
namespace {

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

struct Header {
  size_t size;
  Extension* extensions = nullptr;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataQuery {
  static constexpr int kType = 1;
  Extension base;
  Metadata* answer;
};

struct Array {
  Header header;
  int dtype;
  void* data;
};

struct Arrays {
  Header header;
  int64_t count;
  int* kinds;
  Array** items;
};

struct NewError {
  Header header;
  const char* message;
  int code;
};

struct FutureAction {
  Header header;
  void* future = nullptr;
  void* error = nullptr;
};

struct Table {
  Header header;
  Version version;
  const void* internal;
  void* (*create_error)(NewError*);
  std::array<void*, 12> unused;
  void* (*create_future)(FutureAction*);
  void* (*set_available)(FutureAction*);
  void* (*set_error)(FutureAction*);
};

struct Frame {
  Header header;
  const Table* table;
  void* context;
  int stage;
  Arrays operands, results;
  std::array<void*, 6> attributes;
  void* future;
};

struct Registration {
  size_t size;
  const char* target;
  size_t target_size;
  void* (*handler)(Frame*);
  const char* platform;
  size_t platform_size;
  uint32_t traits;
};

struct FfiExtension {
  PJRT_Extension_Base base;
  std::array<void*, 2> unused;
  PJRT_Error* (*register_handler)(Registration*);
};

void (*the_handler)(HostCall) = nullptr;

void* handle(Frame* frame) {
  if (Extension* query = frame->header.extensions; query && query->type == MetadataQuery::kType) {
    Metadata& answer = *reinterpret_cast<MetadataQuery*>(query)->answer;
    answer.version = {{sizeof(Version)}, 0, 2};
    answer.traits = 0;
    return nullptr;
  }
  const Table* table = frame->table;
  FutureAction created{{sizeof created}};
  if (void* error = table->create_future(&created)) return error;
  frame->future = created.future;
  const auto finish = [table, future = created.future](const std::string& message) {
    FutureAction action{{sizeof action}, future};
    if (!message.empty()) {
      NewError error{{sizeof error}, message.c_str(), PJRT_Error_Code_UNAVAILABLE};
      action.error = table->create_error(&error);
    }
    (action.error ? table->set_error : table->set_available)(&action);
  };
  the_handler({frame->operands.items[0]->data, frame->results.items[0]->data, finish});
  return nullptr;
}

}  // namespace

void register_host_call(const Api& api, std::string_view target, void (*handler)(HostCall)) {
  const PJRT_Extension_Base* extension = api.extension(PJRT_Extension_Type_FFI);
  if (!extension || extension->struct_size < sizeof(FfiExtension)) {
    throw Error(PJRT_Error_Code_UNIMPLEMENTED, "the PJRT plugin takes no custom calls, which collectives need");
  }
  the_handler = handler;
  constexpr std::string_view kPlatform = "Host";
  Registration request{sizeof request, target.data(), target.size(), handle, kPlatform.data(), kPlatform.size(), 0};
  api.raise(reinterpret_cast<const FfiExtension*>(extension)->register_handler(&request));
}

}  // namespace torchtpu::pjrt
