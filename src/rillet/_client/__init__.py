"""From a caller's keywords and environment to the description of a call."""
