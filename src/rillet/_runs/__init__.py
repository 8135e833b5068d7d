"""Runs that outlive their process.

There is one operation: make the same call again. `follower.py` replays what is stored, `loop.py`
then takes the run if nobody has it, and `calls.py` is what the clients call.
"""
