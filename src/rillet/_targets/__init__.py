"""Where a request goes, and with which credentials. No I/O."""
