"""Runs a program here, records its work for a target that need not be, and reports what the compiler makes of it."""
