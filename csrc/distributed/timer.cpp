// DDP's statistics, which it warns about if the device has no timer.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace c10d {
namespace {

// A step is one program, so its parts have no times of their own.
class Untimed final : public Timer {
 public:
  explicit Untimed(c10::Device /*device*/) {}
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kPrivateUse1, Untimed)

}  // namespace
}  // namespace c10d
