"""Where runs are stored. `_runs` has the rules by which a call follows, owns and resumes one.

`store.py` says what is stored, `sqlite.py` and `redis.py` store it, and `worker.py` is the one
thread that talks to a store.
"""
