"""Finds the line and the module of the user's code that an op came from."""
