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
  ir::Hash name;
  std::string text;
  double seconds;  // That it took to compile or to load.
};

using Compilation = std::shared_future<Compiled>;

// `located` is empty, or the same text with users' lines for the plugin's profiler. Those are no part of its name.
// `primitives` is for the note that a long compile leaves on a terminal.
Compilation compile(std::string text, std::string located, size_t primitives);

// Writes a program that has failed to a file, and gives a line of a message that says so.
std::string save_failed(const std::string& text);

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

// Whether a bundle has the program that `text` gives.
bool is_bundled(const std::function<std::string()>& text);

}  // namespace torchtpu::engine
