"""Imports point one way, between files and between folders."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import rillet

ROOT = Path(rillet.__file__).parent
FILES = {
    ".".join(["rillet", *path.relative_to(ROOT).with_suffix("").parts]): path
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    """Also those that are made late, or only for type checkers."""
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            named = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else base for name in named)


IMPORTS = {module: set(imports_of(module)) for module in FILES}


@pytest.mark.parametrize("depth", [2, 3, None], ids=["folders", "inner folders", "files"])
def test_there_is_no_circle(depth):
    graph = defaultdict(set)
    for module, imported in IMPORTS.items():
        for other in imported & FILES.keys():
            source, target = (tuple(name.split(".")[:depth]) for name in (module, other))
            if source != target:
                graph[source].add(target)
    assert len(list(TopologicalSorter(graph).static_order())) > 10  # a circle raises


def test_no_private_module_of_another_package_is_imported():
    foreign = {
        name for names in IMPORTS.values() for name in names if not name.startswith("rillet")
    }
    assert not {name for name in foreign if "._" in name}


def test_the_core_imports_nothing_that_does_io():
    core = {name for module in FILES if "._core." in module for name in IMPORTS[module]}
    assert not core & {"socket", "time", "asyncio", "httpx2", "aiohttp", "random", "redis"}
