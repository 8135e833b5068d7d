"""From a caller's arguments and environment to a request that is ready to send."""
