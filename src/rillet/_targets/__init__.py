"""Where a request goes, and with which credentials.

`endpoint.py` has what every target shares, and `choose.py` makes one from a client's options. A
platform changes how a request is addressed and signed, and how its response is framed. Whatever
may block, such as fetching a token, is yielded as an `Invoke` step.
"""
