"""The immutable values that callers hold: blocks, messages and events."""
