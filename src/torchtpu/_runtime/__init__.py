"""The state of the device in this process: whether it has started, its modes, and the hints for padding."""
