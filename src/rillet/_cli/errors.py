"""How the command fails: an exit code and a sentence."""

from collections.abc import Iterator
from contextlib import contextmanager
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
# The library's advice is for a programmer. Where it names Python, this is the same for a shell.
_REMEDIES = {
    "allow_server_tool_rerun": "Ask again if the tool may safely run twice.",
    "check_deployment": "Check the resource, and that --model is the name of a deployment in it.",
    "give_base_url": "Give a valid one in --base-url or ANTHROPIC_BASE_URL.",
    "pass_key_on_purpose": (
        "To send it there, name that server in ANTHROPIC_BASE_URL instead of --base-url. "
        "Otherwise set ANTHROPIC_API_KEY to that server's key."
    ),
    "raise_max_tokens": "Raise --max-tokens.",
    "raise_max_turns": "Ask for less at a time.",
    "raise_max_wait": "Try again later.",
    "read_new_answer": "Ask again with --hold all, which prints only a whole answer.",
    "read_to_end": "Ask again.",
    "relax_tool_choice": "Remove tool_choice from the request.",
    "set_api_key": "Set the environment variable ANTHROPIC_API_KEY.",
    "set_aws_region": "Set the environment variable AWS_REGION.",
    "set_foundry_key": "Set the environment variable ANTHROPIC_FOUNDRY_API_KEY.",
    "set_foundry_resource": "Set the environment variable ANTHROPIC_FOUNDRY_RESOURCE.",
    "set_vertex_project": "Set the environment variable ANTHROPIC_VERTEX_PROJECT_ID.",
    "set_vertex_region": "Set the environment variable CLOUD_ML_REGION.",
    "shorten_conversation": "Start a new conversation, send less, or lower --max-tokens.",
    "use_streaming": "Leave out --no-stream.",
} | {
    f"raise_{limit}_timeout": "Try again, or raise --timeout."
    for limit in ("connect", "progress", "read", "total", "write")
}
_REPLAY_URL = "http://recording/v1/messages"


def reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


@contextmanager
def file_errors(problem: str, code: ExitCode = ExitCode.USAGE) -> Iterator[None]:
    """An `OSError` in the block becomes a sentence that begins with `problem`."""
    try:
        yield
    except OSError as error:
        raise CommandError(f"{problem}: {reason(error)}.", code) from None


def exit_code(error: rillet.Error | CommandError) -> ExitCode:
    if isinstance(error, CommandError):
        return error.code
    return next((code for kind, code in _CODES if isinstance(error, kind)), ExitCode.FAILED)


def cause(error: rillet.Error) -> str:
    """What went wrong, without advice: for a retry that is under way, or for a replay."""
    return _with_request_id(error.cause.replace(_REPLAY_URL, "the recording"), error)


def sentence(error: rillet.Error | CommandError) -> str:
    """What went wrong, and what to do about it."""
    if isinstance(error, CommandError):
        return str(error)
    remedy = _REMEDIES.get(error.remedy or "")
    return _with_request_id(f"{error.cause} {remedy}" if remedy else str(error), error)


def _with_request_id(text: str, error: rillet.Error) -> str:
    return f"{text} (request {error.request_id})" if error.request_id else text
