#include "engine/base/sync_debug.h"

#include <c10/util/Exception.h>

#include "engine/base/notices.h"

namespace torchtpu::engine {

void announce_wait(std::string_view what) {
  const SyncDebugMode now = sync_debug_mode;
  if (now == SyncDebugMode::Default) return;
  std::string text = c10::str("called a synchronizing tpu operation: ", what);
  TORCH_CHECK(now == SyncDebugMode::Warn, text, "\n  torch.tpu.set_sync_debug_mode(\"default\") allows it");
  post_warning(std::move(text));
}

}  // namespace torchtpu::engine
