// From a program's text to its executable, on a thread of its own: out of a bundle, the disk cache or the compiler.
#pragma once

#include <functional>
#include <future>

#include "engine/store.h"
#include "pjrt/client.h"

namespace torchtpu::engine {

struct Compiled {
  pjrt::Executable executable;
  pjrt::Footprint footprint;  // Zeros if the plugin does not tell.
};

using Compilation = std::shared_future<Compiled>;

// `primitives` is for the note that a long compile leaves on a terminal.
Compilation compile(std::string text, size_t primitives);

// `callback` runs on a compile's thread once its future is ready.
void after_each_compile(void (*callback)());

// Waits until no compile has a thread left. The caller must hold no lock that the callback takes.
void join_compiles();

// What a program is called in caches and bundles: a hash of its text and of the compile options.
ir::Hash program_name(std::string_view text);

struct Stores {
  std::optional<Store> cache{};
  std::vector<Store> bundles{};
  bool reports_misses = false;  // Whether a program that no bundle has is warned about.
};
void set_stores(Stores stores);

}  // namespace torchtpu::engine
