"""Compiled programs on disk: the disk cache, and precompiled bundles."""
