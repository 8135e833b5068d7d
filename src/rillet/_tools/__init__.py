"""Tools, and the loop that answers their calls. No I/O."""
