"""torch.compile and torch.export, by the lowerings of eager mode."""
