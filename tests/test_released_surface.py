"""Every name, argument, base class and flag that the released docs show is still there."""

import inspect
import re
import subprocess
import sys
from functools import cache, reduce
from pathlib import Path

import rillet
import rillet.testing

SURFACE = (Path(__file__).parent / "released" / "surface.txt").read_text().splitlines()


@cache
def flags_of(command):
    words = [sys.executable, "-m", *command.split(), "--help"]
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", subprocess.check_output(words, text=True)))


def still_holds(line):
    """A line is `command --flag`, `name`, `name(argument)` or `Class < Base`."""
    if line.startswith("rillet "):
        command, _, flag = line.rpartition(" ")
        return flag in flags_of(command)
    path, argument, base = re.fullmatch(r"([\w.]+)(?:\((\w+)\))?(?: < (\w+))?", line).groups()
    root, *names = path.split(".")
    value = {"rillet": rillet, "client": rillet.Client(api_key="dummy")}[root]
    try:
        value = reduce(getattr, names, value)
    except AttributeError:  # it may be an attribute that only instances have
        owner = reduce(getattr, names[:-1], value)
        return any(names[-1] in inspect.get_annotations(kind) for kind in owner.__mro__)
    if base:
        return base in [kind.__name__ for kind in value.__mro__]
    return not argument or argument in inspect.signature(value).parameters


def test_the_released_surface_is_whole():
    assert len(SURFACE) > 750
    assert [line for line in SURFACE if not still_holds(line)] == []


def test_the_check_notices_what_is_missing():
    missing = ["rillet --nope", "rillet.Client.nope", "rillet.Retry(nope)", "rillet.Error < Client"]
    assert not any(map(still_holds, missing))
