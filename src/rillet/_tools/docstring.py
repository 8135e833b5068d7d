"""Descriptions from a docstring in Google, NumPy or Sphinx style."""

import re

_PARAMETER_TITLES = (
    "args",
    "arguments",
    "parameters",
    "params",
    "keyword args",
    "keyword arguments",
)
_OTHER_TITLES = ("returns", "return", "yields", "raises")
_SPHINX_PARAMETER = re.compile(r":(?:param|arg)\s+(?:[^:]*\s)?(\w+):(.*)")
_SPHINX_FIELD = re.compile(r":(?:type|returns?|rtype|raises?)\b")
_ENTRY = re.compile(r"(\w+)\s*(?:\(.*?\))?\s*(?::(.*))?")


def read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description, and each parameter's. `docstring` is as `inspect.getdoc` gives it."""
    description: list[str] = []
    parameters: dict[str, list[str]] = {}
    target, in_parameters, is_numpy, entry_indent = description, False, False, None
    lines = docstring.splitlines()
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        text, indent = line.strip(), len(line) - len(line.lstrip())
        underlined = following.strip().startswith("---")
        title = text.rstrip(":").lower() if text.endswith(":") or underlined else ""
        if not indent and title in (*_PARAMETER_TITLES, *_OTHER_TITLES):
            target, entry_indent, is_numpy = [], None, underlined
            in_parameters = title in _PARAMETER_TITLES
        elif sphinx := _SPHINX_PARAMETER.match(text):
            target = parameters[sphinx[1]] = [sphinx[2]]
        elif _SPHINX_FIELD.match(text):
            target = []
        elif target is description or not text:
            target.append(line)
        elif is_numpy and text.startswith("---"):
            continue
        elif (
            not indent
            and not is_numpy
            and entry_indent != 0
            and not (in_parameters and entry_indent is None)
        ):
            target, in_parameters = description, False
            description.append(line)
        elif in_parameters and entry_indent in (None, indent) and (entry := _ENTRY.fullmatch(text)):
            entry_indent = indent
            target = parameters[entry[1]] = [] if is_numpy else [entry[2] or ""]
        else:
            target.append(text)
    described = {name: " ".join(" ".join(words).split()) for name, words in parameters.items()}
    return "\n".join(description).strip(), described
