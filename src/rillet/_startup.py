"""Keeps Ctrl-C quiet while the `rillet` command starts. Other programs are unaffected.

Python imports this package, which takes most of the command's start-up, before it runs any of the
command's own code. So this is the package's first import.
"""

import os
import sys

# The script's path, or the name after `python -m`.
_program = sys.orig_argv[-len(sys.argv) :][:1]

if any(os.path.basename(name) in ("rillet", "rillet.exe") for name in _program):
    import signal

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
