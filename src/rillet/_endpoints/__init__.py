"""Where a request goes, and with which credentials.

`base.py` has what every endpoint shares, and `platform.py` makes one from a client's options. A
platform changes how a request is addressed and signed, and how its response is framed. Whatever
may block, such as fetching a token, is yielded as an `Invoke` step.
"""
