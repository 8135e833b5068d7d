"""The reader's side of a call: the queue of events, and the ways to read it. No I/O."""
