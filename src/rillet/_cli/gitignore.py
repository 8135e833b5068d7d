"""What git ignores, worked out from its files. Git itself is not run."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import webencodings
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

# pathspec lets a pattern for a folder match all that is in it, so `!logs/` would bring back an
# ignored `logs/a.log`. With this after both the pattern and the path, it matches the path alone.
_END = "\0"
# Git's named classes, which pathspec does not know.
_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9A-Fa-f",
}
_SETTING = re.compile(
    r'^[ \t]*(?:\[(\w+).*?\][ \t]*)?(?:([\w-]+)[ \t]*=((?:"[^"\n]*"|[^"#;\n])*))?', re.MULTILINE
)
_DEEPEST_INCLUDE = 10  # as in git


class _Rule(NamedTuple):
    folder: str
    """The rule is relative to this, which ends in a slash."""
    pattern: re.Pattern[str]
    ignores: bool
    folders_only: bool


class Rules(NamedTuple):
    """The ignore rules that hold in one folder. The last one to match decides."""

    rules: tuple[_Rule, ...] = ()
    any_case: bool = False

    def ignores(self, path: Path) -> bool:
        """Whether `path` itself is ignored. The caller asks about each folder above it first."""
        name, is_folder = path.as_posix() + _END, os.path.isdir(path)
        for rule in reversed(self.rules):
            applies = is_folder or not rule.folders_only
            if applies and rule.pattern.search(name.removeprefix(rule.folder)):
                return rule.ignores
        return False

    def with_lines(self, text: str, folder: Path) -> "Rules":
        prefix, added = folder.as_posix().rstrip("/") + "/", []
        for line in text.split("\n"):
            line = re.sub(r"(?<!\\) +$", "", line.removesuffix("\r"))
            glob = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/"))
            glob = re.sub(r"\[:\w+:\]", lambda found: _CLASSES.get(found[0], ""), glob)
            with suppress(ValueError, re.error):  # git also skips a line that makes no sense
                regex, ignores = GitIgnoreSpecPattern.pattern_to_regex(glob + _END)
                if regex and ignores is not None:
                    flags = re.DOTALL | (re.IGNORECASE if self.any_case else 0)
                    added.append(_Rule(prefix, re.compile(regex, flags), ignores, line[-1:] == "/"))
        return Rules((*self.rules, *added), self.any_case)

    def inside(self, folder: Path, *, is_top: bool) -> "Rules":
        """The rules for what is in `folder`, where these are the rules for `folder` itself."""
        rules, files = self, [folder / ".gitignore"]
        if is_top or _is_repository(folder):
            git_folder = _git_folder(folder)
            settings = [pair for file in _config_files(git_folder) for pair in _settings(file)]
            ignore_case = dict(settings).get("core.ignorecase", "").lower()
            rules = self._replace(any_case=ignore_case in ("true", "yes", "on", "1"))
            # Which `includeIf` holds is not worked out, so each file that is named counts.
            named = [value for name, value in settings if name == "core.excludesfile"]
            globally = [folder / os.path.expanduser(name) for name in named]
            files = [_config_home() / "ignore", *globally, git_folder / "info/exclude", *files]
        for file in files:
            rules = rules.with_lines(_text(file), folder)
        return rules


def top_of(folder: Path) -> Path:
    """The root of the repository that holds `folder`, or `folder` if there is none."""
    return next(filter(_is_repository, [folder, *folder.parents]), folder)


def _is_repository(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _git_folder(top: Path) -> Path:
    """In a submodule or a linked worktree, `.git` is a file that says where the folder is."""
    own = top / (_text(top / ".git").removeprefix("gitdir:").strip() or ".git")
    return own / _text(own / "commondir").strip()


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")


def _config_files(git_folder: Path) -> list[Path]:
    return [
        Path(os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig")),
        _config_home() / "config",
        Path(os.environ.get("GIT_CONFIG_GLOBAL", os.path.expanduser("~/.gitconfig"))),
        git_folder / "config",
    ]


def _settings(file: Path, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each `section.key` of a config file and of those that it includes, with its value."""
    section = ""
    for new_section, key, written in _SETTING.findall(_text(file)):
        section = new_section or section
        name = f"{section}.{key}".lower()
        value = written.strip().replace('"', "").replace("\\\\", "\\")
        if name in ("include.path", "includeif.path") and depth < _DEEPEST_INCLUDE:
            yield from _settings(file.parent / os.path.expanduser(value), depth + 1)
        yield name, value


def _text(file: Path) -> str:
    """A file that is there but cannot be read raises, since it may be what protects a secret."""
    data = file.read_bytes() if os.path.isfile(file) else b""
    return webencodings.decode(data, "utf-8", "replace")[0]
