#include "pjrt/client.h"

#include <memory>

#include "pjrt/compile_options.h"

namespace torchtpu::pjrt {
namespace {

PJRT_Program as_program(std::string_view text) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = sizeof(PJRT_Program),
          .code = const_cast<char*>(text.data()),
          .code_size = text.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

Footprint footprint_of(const Handle<PJRT_Executable>& executable) {
  const auto stats =
      executable.api().call(&PJRT_Api::PJRT_Executable_GetCompiledMemoryStats, {.executable = executable.get()});
  return {stats.argument_size_in_bytes, stats.output_size_in_bytes - stats.alias_size_in_bytes,
          stats.temp_size_in_bytes};
}

}  // namespace

bool Event::is_ready() const { return api().call(&PJRT_Api::PJRT_Event_IsReady, {.event = get()}).is_ready; }

void Event::await() const { api().call(&PJRT_Api::PJRT_Event_Await, {.event = get()}); }

void Event::on_ready(std::function<void()> callback) const {
  struct Waiter {
    const Api& api;
    std::function<void()> callback;
  };
  const auto wake = [](PJRT_Error* error, void* pointer) {
    const std::unique_ptr<Waiter> waiter(static_cast<Waiter*>(pointer));
    try {
      waiter->api.raise(error);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): await() reports it.
    }
    waiter->callback();
  };
  api().call(&PJRT_Api::PJRT_Event_OnReady,
             {.event = get(), .callback = wake, .user_arg = new Waiter{api(), std::move(callback)}});
}

Event Buffer::download(std::span<std::byte> host, size_t rank) const {
  // A TPU's own layouts are tiled and may be transposed, so ask for row-major by name.
  std::vector<int64_t> minor_to_major(rank);
  for (size_t i = 0; i < rank; ++i) minor_to_major[i] = static_cast<int64_t>(rank - 1 - i);
  PJRT_Buffer_MemoryLayout layout{.struct_size = sizeof layout,
                                  .tiled = {.struct_size = sizeof(PJRT_Buffer_MemoryLayout_Tiled),
                                            .minor_to_major = minor_to_major.data(),
                                            .minor_to_major_size = rank},
                                  .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  const auto args = api().call(&PJRT_Api::PJRT_Buffer_ToHostBuffer,
                               {.src = get(), .host_layout = &layout, .dst = host.data(), .dst_size = host.size()});
  return {api(), args.event};
}

Buffer Buffer::copy_to(PJRT_Device* device) const {
  return {api(), api().call(&PJRT_Api::PJRT_Buffer_CopyToDevice, {.buffer = get(), .dst_device = device}).dst_buffer};
}

Executable::Run Executable::launch(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                                   size_t result_count) const {
  PJRT_ExecuteOptions options{.struct_size = sizeof options};
  std::vector<PJRT_Buffer*> results(result_count);
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** result_list = results.data();
  PJRT_Event* done = nullptr;
  api().call(&PJRT_Api::PJRT_LoadedExecutable_Execute, {.executable = get(),
                                                        .options = &options,
                                                        .argument_lists = &argument_list,
                                                        .num_devices = 1,
                                                        .num_args = arguments.size(),
                                                        .output_lists = &result_list,
                                                        .device_complete_events = &done,
                                                        .execute_device = device});
  Run run{.done = {api(), done}};
  run.results.reserve(result_count);
  for (PJRT_Buffer* result : results) run.results.emplace_back(api(), result);
  return run;
}

std::optional<Footprint> Executable::footprint() const {
  try {
    const auto args = api().call(&PJRT_Api::PJRT_LoadedExecutable_GetExecutable, {.loaded_executable = get()});
    return footprint_of({api(), args.executable});
  } catch (const Error&) {
    return std::nullopt;
  }
}

Client::Client(const Api& api, const std::map<std::string, int64_t>& options) : api_(api) {
  std::vector<PJRT_NamedValue> values;
  values.reserve(options.size());
  for (const auto& [name, value] : options) {
    values.push_back({.struct_size = sizeof(PJRT_NamedValue),
                      .name = name.data(),
                      .name_size = name.size(),
                      .type = PJRT_NamedValue_kInt64,
                      .int64_value = value,
                      .value_size = 1});
  }
  client_ =
      api.call(&PJRT_Api::PJRT_Client_Create, {.create_options = values.data(), .num_options = values.size()}).client;
  const auto found = api.call(&PJRT_Api::PJRT_Client_AddressableDevices, {.client = client_});
  devices_.assign(found.addressable_devices, found.addressable_devices + found.num_addressable_devices);
}

std::string Client::platform_name() const {
  const auto args = api_.call(&PJRT_Api::PJRT_Client_PlatformName, {.client = client_});
  return {args.platform_name, args.platform_name_size};
}

std::string Client::device_kind(PJRT_Device* device) const {
  auto* description = api_.call(&PJRT_Api::PJRT_Device_GetDescription, {.device = device}).device_description;
  const auto args = api_.call(&PJRT_Api::PJRT_DeviceDescription_Kind, {.device_description = description});
  return {args.device_kind, args.device_kind_size};
}

std::optional<int64_t> Client::memory_limit(PJRT_Device* device) const {
  try {
    const auto stats = api_.call(&PJRT_Api::PJRT_Device_MemoryStats, {.device = device});
    return stats.bytes_limit_is_set ? std::optional(stats.bytes_limit) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Buffer Client::upload(PJRT_Device* device, const void* data, PJRT_Buffer_Type type, std::span<const int64_t> shape,
                      std::span<const int64_t> byte_strides) const {
  const auto args = api_.call(&PJRT_Api::PJRT_Client_BufferFromHostBuffer,
                              {.client = client_,
                               .data = data,
                               .type = type,
                               .dims = shape.data(),
                               .num_dims = shape.size(),
                               .byte_strides = byte_strides.empty() ? nullptr : byte_strides.data(),
                               .num_byte_strides = byte_strides.size(),
                               .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
                               .device = device});
  const Event copied(api_, args.done_with_host_buffer);
  return {api_, args.buffer};
}

Executable Client::compile(std::string_view program) const {
  const PJRT_Program code = as_program(program);
  const std::string options = compile_options();
  const auto args = api_.call(
      &PJRT_Api::PJRT_Client_Compile,
      {.client = client_, .program = &code, .compile_options = options.data(), .compile_options_size = options.size()});
  return {api_, args.executable};
}

Footprint compile_for_topology(const Api& api, std::string_view topology, std::string_view program) {
  const auto created = api.call(&PJRT_Api::PJRT_TopologyDescription_Create,
                                {.topology_name = topology.data(), .topology_name_size = topology.size()});
  const Handle<PJRT_TopologyDescription> description(api, created.topology);
  const PJRT_Program code = as_program(program);
  const std::string options = compile_options();
  const auto compiled = api.call(&PJRT_Api::PJRT_Compile, {.topology = description.get(),
                                                           .program = &code,
                                                           .compile_options = options.data(),
                                                           .compile_options_size = options.size()});
  return footprint_of({api, compiled.executable});
}

}  // namespace torchtpu::pjrt
