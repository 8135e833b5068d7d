"""One response: bytes -> SSE frames -> wire events -> well-formed events."""
