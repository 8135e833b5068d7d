"""Keeping within a rate limit.

`pace.py` holds the rules, as arithmetic on a small state, with the token buckets of `buckets.py`.
`queue.py` lines calls up behind those rules.
"""
