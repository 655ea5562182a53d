#include "engine/compiler.h"

#include <c10/util/Exception.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "engine/notices.h"
#include "engine/runtime.h"
#include "engine/timeline.h"
#include "pjrt/compile_options.h"

namespace torchtpu::engine {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kWorthTelling{2};

// A large compile takes several GB.
constexpr int kMostThreads = 16;

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

struct Pool {
  std::mutex mutex;
  std::condition_variable changed;
  int threads = 0;
  int free_turns = std::clamp(usable_cores(), 2, kMostThreads);
  std::shared_ptr<const Stores> stores = std::make_shared<Stores>();
  std::atomic<void (*)()> callback{nullptr};

  template <class Ready, class Change>
  void when(const Ready& ready, const Change& change) {
    std::unique_lock lock(mutex);
    changed.wait(lock, ready);
    change();
    changed.notify_all();
  }

  template <class Change>
  void now(const Change& change) {
    when([] { return true; }, change);
  }
};

Pool& pool() {
  static auto& instance = *new Pool;
  return instance;
}

void dump(const std::string& text, const ir::Hash& name) {
  const char* folder = std::getenv("TORCH_TPU_DUMP_DIR");
  if (!folder || !*folder) return;
  static std::atomic<int> count{0};
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string number = std::to_string(100000 + count++).substr(1);
  std::ofstream file(std::filesystem::path(folder) / (number + '-' + spell(name).substr(0, 16) + ".mlir"));
  static std::atomic_flag warned;
  if (!(file << text << std::flush) && !warned.test_and_set()) {
    post_warning(c10::str("cannot write programs to TORCH_TPU_DUMP_DIR=", folder));
  }
}

pjrt::Executable run_compiler(const std::string& text, size_t primitives) {
  const Clock::time_point start = Clock::now();
  auto work = std::async(isatty(STDERR_FILENO) ? std::launch::async : std::launch::deferred,
                         [&] { return client().compile(text); });
  const bool is_long = work.wait_for(kWorthTelling) == std::future_status::timeout;
  if (is_long) std::fprintf(stderr, "torchtpu: compiling a program of %zu operations...\n", primitives);
  pjrt::Executable executable = work.get();
  const std::chrono::nanoseconds taken = Clock::now() - start;
  if (is_long) std::fprintf(stderr, "torchtpu: compiled it in %.0f s\n", std::chrono::duration<double>(taken).count());
  ++counters.compiles;
  counters.compile_nanoseconds += taken.count();
  return executable;
}

pjrt::Executable load(const Store& store, const ir::Hash& name) {
  const std::optional<std::string> serialized = store.read(name);
  if (!serialized) return {};
  try {
    pjrt::Executable executable = client().load(*serialized);
    ++counters.loads;
    ++counters.cache_hits;
    return executable;
  } catch (const pjrt::Error&) {
    return {};
  }
}

void keep(const Store& cache, const ir::Hash& name, const pjrt::Executable& executable) {
  try {
    cache.write(name, executable.binary().serialize());
    cache.trim();
  } catch (const std::exception& error) {
    static std::atomic_flag warned;
    if (warned.test_and_set()) return;
    post_warning(c10::str("cannot keep compiled programs in ", cache.folder().string(), ": ", error.what(),
                          ". Later runs will compile again; TORCH_TPU_CACHE_DIR can name another folder"));
  }
}

pjrt::Executable obtain(const std::string& text, const ir::Hash& name, size_t primitives, const Stores& stores) {
  for (const Store& bundle : stores.bundles) {
    if (!bundle.has(name)) continue;
    if (pjrt::Executable found = load(bundle, name)) return found;
    post_warning(c10::str("the program ", spell(name), " of the bundle ", bundle.folder().string(),
                          " is damaged or cannot be loaded, and is compiled afresh"));
  }
  if (!stores.cache) return run_compiler(text, primitives);
  if (pjrt::Executable found = load(*stores.cache, name)) return found;
  const Store::Claim claim = stores.cache->claim(name);
  if (pjrt::Executable found = load(*stores.cache, name)) return found;
  pjrt::Executable executable = run_compiler(text, primitives);
  keep(*stores.cache, name, executable);
  return executable;
}

}  // namespace

ir::Hash program_name(std::string_view text) {
  const std::string for_tpu = pjrt::compile_options(false, text) + pjrt::options_by_kind(text);
  return ir::Hash().add(text).add(for_tpu).add(pjrt::compile_options(true, text));
}

std::string save_failed(const std::string& text) {
  static const std::string folder = [] {
    std::error_code ignored;
    std::string pattern = std::filesystem::temp_directory_path(ignored) / "torchtpu-XXXXXX";
    return mkdtemp(pattern.data()) ? pattern : "";
  }();
  const std::string path = c10::str(folder, '/', spell(program_name(text)).substr(0, 16), ".mlir");
  if (folder.empty() || !(std::ofstream(path) << text << std::flush)) return "";
  return "\n  Its program is saved. To reproduce this: torchtpu replay " + path;
}

Compilation compile(std::string text, std::string located, size_t primitives) {
  const ir::Hash name = program_name(text);
  dump(text, name);
  std::shared_ptr<const Stores> stores;
  pool().now([&] { stores = pool().stores; });
  if (stores->reports_misses && std::ranges::none_of(stores->bundles, [&](const Store& s) { return s.has(name); })) {
    post_warning(c10::str("the bundle lacks a program of ", primitives, " operations (", spell(name), ")"));
  }

  const Cause cause = current_cause();
  std::packaged_task<Compiled()> task(
      [text = std::move(text), located = std::move(located), name, primitives, stores, cause] {
        const Stopwatch watch(Track::Compiles, "compile program " + spell(name).substr(0, 8), 0, cause);
        const Clock::time_point start = Clock::now();
        pjrt::Executable executable = obtain(located.empty() ? text : located, name, primitives, *stores);
        const pjrt::Footprint footprint = executable.binary().footprint().value_or(pjrt::Footprint{});
        return Compiled{std::move(executable), footprint, name, text,
                        std::chrono::duration<double>(Clock::now() - start).count()};
      });
  Compilation compilation = task.get_future();
  // The count rises under the lock, so the thread cannot lower it first.
  pool().now([&] {
    std::thread([task = std::move(task)]() mutable {
      pool().when([] { return pool().free_turns > 0; }, [] { --pool().free_turns; });
      std::exchange(task, {})();
      pool().now([] { ++pool().free_turns; });
      if (const auto callback = pool().callback.load()) callback();
      pool().now([] { --pool().threads; });
    }).detach();
    ++pool().threads;
  });
  return compilation;
}

void after_each_compile(void (*callback)()) { pool().callback = callback; }

void join_compiles() {
  pool().when([] { return pool().threads == 0; }, [] {});
}

bool is_bundled(const std::function<std::string()>& text) {
  std::shared_ptr<const Stores> stores;
  pool().now([&] { stores = pool().stores; });
  if (stores->bundles.empty()) return false;
  const ir::Hash name = program_name(text());
  return std::ranges::any_of(stores->bundles, [&](const Store& bundle) { return bundle.has(name); });
}

void set_stores(Stores stores) {
  pool().now([&] { pool().stores = std::make_shared<const Stores>(std::move(stores)); });
}

}  // namespace torchtpu::engine
