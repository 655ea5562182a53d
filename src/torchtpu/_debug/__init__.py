"""Tools that tell why a run is slow or wrong, down to a line of the user's code."""
