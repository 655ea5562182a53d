// Keeps autograd from starting its threads for the device in a program that does not use the device.
#pragma once

namespace torchtpu::device {

// Autograd starts them at the first backward pass of any kind, and from then on refuses one in a forked child. This
// comes before a backward pass, under the GIL.
void prepare_backward();

// Starts the threads if they were held back. Autograd needs them for the device's tensors, even for fake ones.
void start_autograd_threads();

}  // namespace torchtpu::device
