"""The blocking shell. It performs the steps that the core asks for and decides nothing."""
