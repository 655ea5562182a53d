"""Random small models and their gradients, at real sizes and on extreme values, against the CPU."""
