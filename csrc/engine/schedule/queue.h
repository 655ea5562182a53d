// A device's pending calls. The segmenter cuts them, and the segments pass through the gate to the executor.
#pragma once

#include "engine/schedule/gate.h"
#include "engine/schedule/segmenter.h"

namespace torchtpu::engine {

// Any thread may use a queue. Its one lock also guards its gate, its executor and its arrays. Under that lock nothing
// waits for a compile, the device or another rank, and nothing calls Python.
class Queue {
 public:
  // `wake` must have some thread call `advance` soon. It may be called under the lock, or on a thread of the plugin.
  Queue(c10::DeviceIndex device, Backend& backend, ProgramCache& programs, std::function<void()> wake)
      : device_(device), executor_(device, backend, programs, std::move(wake)) {}

  // It must have been drained.
  void set_backend(Backend& backend);

  // To be called before each op. Makes the cuts that are due, and waits if the host is too far ahead.
  void begin_op(Phase phase);

  // Appends `call` and gives its pending outputs.
  ArrayList record(Call&& call);

  // Hints for the segmenter. What an optimizer makes out of nothing in its `first` step is its state.
  void begin_step(bool first);
  void end_step(const char* line);
  // Replaces each of `arrays` that is such state, and still pending, by the first of them that is made alike.
  void merge_equal_state(ArrayList& arrays);
  void note_upload(int64_t bytes);
  // The op at hand is a whole step of a decoder, unless it belongs to a training step.
  void note_decoder();

  // Submits all that is pending. `why` completes "a cut for".
  void flush(const char* why);
  // The same for a step that will come again, and so may borrow a program.
  void flush_step(const char* why);

  // Launches what was waiting for a compile, the device or other ranks. At a tick it also looks for stalls.
  void advance(bool is_tick = false);

  // These wait for what has been flushed, and flush nothing.
  void wait_until_launched();
  void drain();

  // Flushes, and has `callback` called from some thread once all is done.
  void when_done(std::function<void()> callback);

  // Flushes, and tells whether all is done. A host that keeps polling counts as waiting.
  bool is_done();
  void note_poll();

  // Waits for all that is pending, or for all that needs no other rank. Raises the failures not seen yet.
  void synchronize(bool with_collectives = true);

  // For Debug mode: waits for all that needs no other rank, and raises the failures of this thread's ops.
  void complete_op();

  // For the exit: launches the pending checks, and no other work. Gives whether any check is under way.
  bool launch_checks();

  // Whether a collective of this queue has ended by `deadline`. With `raises`, its failure is raised.
  bool wait_for(const CollectiveStatus& status, Gate::Clock::time_point deadline, bool raises);

  // Waits until the other ranks, or those of `comm`, need nothing more of this queue. Raises nothing.
  void finish_collectives(const Communicator* comm = nullptr);

  // Copies `array` to `host`, row-major. Raises if any of its bytes that are `used` is invalid. One that `overtakes`,
  // as on a side stream, waits for no later launch.
  void download(const ArrayPtr& array, std::span<std::byte> host, bool overtakes = false, ByteRange used = {});

  // Raises as `download` would.
  void expect_valid(const ArrayPtr& array);

  // The copy is as invalid as `array`.
  ArrayPtr copy_to(const ArrayPtr& array, c10::DeviceIndex device);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void submit(std::span<Segment> segments, std::optional<HostRead> read = {});
  void flush(Lock& lock, const char* why, std::optional<HostRead> read = {});
  void flush_at_mark(Lock& lock, const char* why);
  void flush_for(Lock& lock, const Array& array);
  void submit_if_awaited();
  void call_back();
  void wait_for_launch(Lock& lock, const Array& array);
  void wait_for(Lock& lock, const Array& array, bool overtakes = false);
  void expect_data(const Array& array) const;

  const c10::DeviceIndex device_;
  std::mutex mutex_;
  Calls pending_;
  Hints hints_;
  ska::flat_hash_set<const char*> lines_warned_of_;
  bool is_in_first_step_ = false;
  Executor executor_;
  Gate gate_{executor_};
  size_t pending_at_last_tick_ = 0;
  Gate::Clock::time_point idle_since_;
  std::deque<std::pair<uint64_t, std::function<void()>>> callbacks_;  // By the gate's marks.
};

}  // namespace torchtpu::engine
