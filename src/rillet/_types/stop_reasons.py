"""What each stop reason means for the turn that it ends."""

CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "server_timeout")
"""The model had more to say."""

DISCARDED = ("refusal", "schema_enforcement_failed")
"""The turn must not be used, or sent back."""

SERVER_GOES_ON = ("pause_turn", "compaction")
"""The turn is unfinished, and goes on when it is sent back."""

CALLS_RUN = ("tool_use", "end_turn", "max_tokens", "server_timeout", *SERVER_GOES_ON)
"""Its complete calls may run. Some gateways say `end_turn` after a call."""
