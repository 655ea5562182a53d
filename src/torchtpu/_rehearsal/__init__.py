"""Runs a program here, and has libtpu compile its work for a TPU that is not."""
