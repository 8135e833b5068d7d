"""Recovery for programs that use another client: the HTTP transports, and `rillet serve`.

`relay.py` has the rules of one call, without I/O. `transport.py`, `async_transport.py` and `app.py`
are its three shells.
"""
