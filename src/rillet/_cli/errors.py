"""How the command fails: an exit code and a sentence."""

import re
from enum import IntEnum

import rillet


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    AUTHENTICATION = 3
    RATE_LIMIT = 4
    NETWORK = 5
    SERVER = 6
    # What a shell reports for a program that SIGINT or SIGPIPE has ended.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class CommandError(Exception):
    """An error of the command's own. Its text is the sentence to show."""

    def __init__(self, sentence: str, code: ExitCode = ExitCode.USAGE) -> None:
        super().__init__(sentence)
        self.code = code


_CODES: list[tuple[type[rillet.Error], ExitCode]] = [
    (rillet.CredentialsError, ExitCode.AUTHENTICATION),
    (rillet.AuthenticationError, ExitCode.AUTHENTICATION),
    (rillet.PermissionDeniedError, ExitCode.AUTHENTICATION),
    (rillet.UsageError, ExitCode.USAGE),
    (rillet.RateLimitError, ExitCode.RATE_LIMIT),
    (rillet.APIConnectionError, ExitCode.NETWORK),
    (rillet.InternalServerError, ExitCode.SERVER),
]
# The library's remedies are for a programmer. These are the same for someone at a shell.
_REMEDIES = {
    r", or pass api_key= to the client": "",
    r"in base_url= or": "in --base-url or",
    r"Timeouts\(\w+=\.\.\.\)": "--timeout",
    r"Use messages\.stream\(\)": "Leave out --no-stream",
    r"Call get_final_message\(\) .*": "Ask again; --no-stream prints only a whole answer.",
    r", which is max_turns\. .*": ". Ask for less at a time.",
    r"; Retry\(rerun_server_tools=True\) allows that": "",
    r"over max_wait \((.*?)\)": r"over the limit of \1",
    r"The body from http://recording/\S+ \(.*?\)(.*) Check the base URL.*": r"The recording\1",
    r"http://recording/v1/messages": "the recording",
}


def exit_code(error: rillet.Error | CommandError) -> ExitCode:
    if isinstance(error, CommandError):
        return error.code
    return next((code for kind, code in _CODES if isinstance(error, kind)), ExitCode.FAILED)


def cause(error: rillet.Error) -> str:
    """The sentence, for where trying again is under way or would change nothing."""
    return re.sub(r" Try again(?: later)?(?:, or [^.]*)?\.", "", sentence(error))


def sentence(error: rillet.Error | CommandError) -> str:
    text = str(error)
    if isinstance(error, rillet.Error):
        for pattern, remedy in _REMEDIES.items():
            text = re.sub(pattern, remedy, text)
        if error.request_id:
            text += f" (request {error.request_id})"
    return text
