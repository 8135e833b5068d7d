"""The JSON files of `--request`, `--conversation` and `--schema`.

Only what the command itself relies on is checked. The rest is for the server to judge.
"""

from ..errors import CommandError
from ..history import Json
from .files import name_of, parse_json, read_bytes

_USUAL_FIELDS = {"messages", "model", "system", "max_tokens", "tools"}


def read_request(path: str) -> Json:
    return checked(_parse_object(read_bytes(path), name_of(path)), name_of(path))


def read_schema(path: str) -> Json:
    return _parse_object(read_bytes(path), name_of(path))


def parse_conversation(data: bytes, name: str) -> Json:
    body = checked(_parse_object(data, name), name) if data.strip() else {}
    if body and not body.keys() & _USUAL_FIELDS:  # some other file, which a save would ruin
        raise CommandError(f'{name} is not a conversation: it has no "messages".')
    return body


def checked(body: Json, name: str) -> Json:
    if problem := _problem(body):
        raise CommandError(f"{name} is not a Messages request: {problem}.")
    return body


def _parse_object(data: bytes, name: str) -> Json:
    value = parse_json(data, name)
    if not isinstance(value, dict):
        raise CommandError(f"{name} must be a JSON object, in curly brackets.")
    return value


def _problem(body: Json) -> str | None:
    if "role" in body and "messages" not in body:
        return 'it is a single message, not an object with "messages"'
    for field in ("messages", "tools"):
        items = body.get(field, [])
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            return f'"{field}" must be a list of objects'
    for number, message in enumerate(body.get("messages", []), 1):
        if "role" not in message or not isinstance(message.get("content"), str | list):
            return f'message {number} needs a "role", and a string or a list as "content"'
    return None
