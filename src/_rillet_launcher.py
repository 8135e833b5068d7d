"""Starts the `rillet` command.

It lies outside the package because importing the package takes most of the command's start-up, and
Ctrl-C during that should end the process without a traceback.
"""

import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    import rillet._cli.main

    rillet._cli.main.main()
