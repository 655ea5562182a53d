#include "engine/replay.h"

#include "engine/runtime.h"
#include "engine/transfer.h"

namespace torchtpu::engine {

void replay(const std::string& text, const std::vector<ir::Type>& inputs, size_t result_count) {
  const pjrt::Executable executable = client().compile(text);
  std::vector<pjrt::Buffer> buffers;
  std::vector<PJRT_Buffer*> arguments;
  for (const ir::Type& type : inputs) {
    const std::vector<std::byte> zeros(type.bytes());
    arguments.push_back(buffers.emplace_back(upload_buffer(0, type, zeros.data())).get());
  }
  executable.launch(client().devices()[0], arguments, result_count, {}).done.await();
}

}  // namespace torchtpu::engine
