"""A tool's description, and each parameter's, from a docstring in Google, NumPy or Sphinx style.

`docstring_parser` reads the parameters. Its own description ends at the first section, but examples
and notes further down are meant for the model too, so ours is the docstring less these sections.
"""

import re
import textwrap
from contextlib import suppress

_PARAMETERS = r"(?:keyword\ )?(?:args|arguments)|parameters|params"
_RESULTS = r"returns?|yields|raises"
_TITLE = rf"(?:{_PARAMETERS}|{_RESULTS})"
_INDENTED = r"(?:(?!\ *:(?:param|arg|type|returns?|rtype|raises?)\b)[ \t].*\n|\n)*"
_SECTION = rf"""(?imx)
    ^(?:{_PARAMETERS}) :?\ *\n \ *---.*\n (?P<numpy> (?:(?!{_TITLE}:?\ *\n\ *---).*\n)* )
  | ^(?:{_RESULTS})    :?\ *\n \ *---.*\n            (?:(?!{_TITLE}:?\ *\n\ *---).*\n)*
  | ^(?:{_PARAMETERS}) :\ *\n+ (?P<google> (?=[ \t]){_INDENTED} | (?:(?!{_TITLE}:\ *\n).*\n)* )
  | ^(?:{_RESULTS})    :\ *\n {_INDENTED}
  | ^\ *(?P<sphinx> :(?:param|arg)\ (?:[^:\n]*\ )?\w+:.*\n {_INDENTED} )
  | ^\ *:(?:type|returns?|rtype|raises?)\b.*\n {_INDENTED}
"""


def read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """`docstring` is as `inspect.getdoc` gives it."""
    text = docstring + "\n"
    described: dict[str, str] = {}
    for section in re.finditer(_SECTION, text):
        if style := section.lastgroup:
            described |= _parameters(style, textwrap.dedent(section[style]))
    return re.sub(_SECTION, "", text).strip(), described


def _parameters(style: str, section: str) -> dict[str, str]:
    from docstring_parser import ParseError, google, numpydoc, rest

    if style == "numpy":
        parse, texts = numpydoc.parse, [f"\nParameters\n----------\n{section}"]
    elif style == "sphinx":
        parse, texts = rest.parse, [f"\n{_one_line(section)}"]
    else:  # entry by entry, since the parser gives up on a section with one badly indented line
        entries = re.split(r"\n(?=\**\w+ *(?:\(.*\))? *(?::|\n))", section)
        parse, texts = google.parse, [f"\nArgs:\n  {_one_line(entry)}" for entry in entries]
    described = {}
    for text in texts:
        with suppress(ParseError):
            for parameter in parse(text).params:
                described[parameter.arg_name.strip()] = _one_line(parameter.description or "")
    return described


def _one_line(text: str) -> str:
    return " ".join(text.split())
