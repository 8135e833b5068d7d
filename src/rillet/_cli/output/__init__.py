"""What the user sees: the answer on stdout, and everything else on stderr."""
