"""One call, across all its requests. No socket, no clock, no file."""
