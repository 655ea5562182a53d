#include "device/runtime/generator.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

#include "device/runtime/guard.h"
#include "engine/calls/trace.h"

namespace torchtpu::device {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({c10::kPrivateUse1, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return c10::kPrivateUse1; }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "expected a tpu RNG state of ", sizeof state_, " bytes, got ",
                state.numel());
    std::memcpy(&state_, state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

  // CUDA's offsets are multiples of 4, and code written for it checks that.
  Draw advance() { return std::exchange(state_, {state_.seed, state_.offset + 4}); }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  Draw state_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device < 0 ? current_device() : device);
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static std::array<std::once_flag, kMostDevices> made;
  static auto& generators = *new std::array<at::Generator, kMostDevices>;
  if (device < 0) device = current_device();
  std::call_once(made[device], [&] {
    generators[device] = new_generator(device);
    generators[device].seed();
  });
  return generators[device];
}

Draw draw(const std::optional<at::Generator>& generator, c10::DeviceIndex device) {
  // A graph draws from the device's own generator each time that it is called.
  const engine::Trace* trace = engine::Trace::current();
  if (trace && trace->kind() == engine::Trace::Kind::Graph && !generator) return {};
  engine::Trace::forbid();
  auto* source = at::get_generator_or_default<Generator>(generator, default_generator(device));
  const std::scoped_lock lock(source->mutex_);
  return source->advance();
}

}  // namespace torchtpu::device
