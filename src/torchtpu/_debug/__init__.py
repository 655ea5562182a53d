"""Why a run is slow, big or wrong, down to a line of the user's code."""
