"""Tool input: from JSON fragments to a value, a verdict, a repair or a live preview."""
