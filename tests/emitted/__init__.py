"""Records the StableHLO that a tree emits, and compares two recordings. A refactor must not change that text."""
