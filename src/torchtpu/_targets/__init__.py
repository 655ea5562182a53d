"""What programs are compiled for: the generations and slices of TPUs, and the plugin that drives each platform."""
