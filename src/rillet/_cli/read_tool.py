"""The `Read` tool of `--read DIR`, and what it withholds."""

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import rillet

from .._json import Json
from .._tools.results import ToolFailure
from .errors import CommandError, file_errors
from .inputs import decode

# Some 65,000 tokens: a large source file, and still a small part of the context.
MAX_FILE_BYTES = 256 << 10
MAX_ENTRIES = 1000
# Saved conversations hold this text, and `is_read_tool` knows the tool by it.
_DESCRIPTION = (
    "Read a UTF-8 text file of up to 256 KiB in the user's project, or list a directory there."
)

# A FIFO must not block the open, and a link that appears after the check must not be followed.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)


# In the syntax of a .gitignore, for any letter case. Up to `!*/` they match no folder.
_SECRET_NAMES = """
    .env* *.env _env env.sh env.list env.json *.env.json .dev.vars* .flaskenv
    !.env*.example !.env*.sample !.env*.template
    id_rsa* id_dsa* id_ecdsa* id_ed25519* ssh_host_*_key !*.pub
    *.pem *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.keytab *.kdbx
    .netrc _netrc .npmrc .pypirc .pgpass .my.cnf .git-credentials .htpasswd .s3cfg .boto
    .dockercfg .vault-token .terraformrc kubeconfig *.kubeconfig
    *.tfvars *.tfvars.json *.tfstate *.tfstate.*
    credentials credentials.json credentials.toml .credentials.json *_credentials.json
    client_secret*.json secrets.json secrets.toml secrets.yaml secrets.yml .*_history
    **/.docker/config.json **/.m2/settings.xml **/.config/gh/hosts.yml
    !*/
    .git .env/ .envs/ .ssh/ .gnupg/ .aws/ .azure/ .kube/ **/.config/gcloud/
"""
# An environment file is often named after its stage. Other names, such as env.py, are source.
_STAGE_FILE = re.compile(
    r"(?i)(?:.*[._-])?env(?:[._-](?:local|dev|development|test|testing|ci|qa|stage|staging|prod"
    r"|production|live|docker|secrets?))+"
)
_LONGEST_NAME = 255
# What editors and people add to the name of a copy.
_MARKS_OF_A_COPY = re.compile(
    r"(?i)^\.?#|^\.(?=.*\.sw[a-p]$)|(?:[#~]|\.~\d+~|\.(?:bak|backup|old|orig|save|tmp|sw[a-p]))+$"
)
# A header counts only with a body, so that code which merely names one can be read.
_PRIVATE_KEY = re.compile(
    rb"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)? ?-{4,5}"  # PEM, OpenSSH and PGP
    rb"(?: {0,8}(?:[\r\n]|\\[rn])(?:\s|\\[rn]){0,200}\w|.{0,200}?[A-Za-z0-9+/]{40})"
    rb"|PuTTY-User-Key-File-\d: |AGE-SECRET-KEY-1[A-Z0-9]{50}|client-key-data: LS0t",
    re.DOTALL,
)
_WHY_WITHHELD = "git's own files, what git ignores, and files of keys or passwords"


def read_tool(directory: str) -> rillet.Tool[..., str]:
    root = Path(os.path.realpath(directory))
    if not os.path.isdir(root):
        raise CommandError(f"--read needs a directory, and {directory} is not one.")
    with file_errors(f"{directory} cannot be read"):
        if _is_withheld(root, root):
            raise CommandError(
                f"--read withholds {_WHY_WITHHELD}, and so all of {directory}. Send a file with -a."
            )

    def read(file_path: str) -> str:
        """Args:
        file_path: Relative to the project's root, which is ".".
        """
        try:
            # An error's own text would tell the model where the directory is.
            with file_errors(f"{file_path} cannot be read"):
                target = _resolve(root, file_path)
                return _listing(root, target) if target.is_dir() else _text(target, file_path)
        except CommandError as failure:
            raise ToolFailure(str(failure)) from None

    return rillet.Tool(read, name="Read", description=_DESCRIPTION)


def is_read_tool(definition: Json) -> bool:
    """Whether a saved tool is this one, and not a user's own of the same name."""
    return (definition.get("name"), definition.get("description")) == ("Read", _DESCRIPTION)


def _resolve(root: Path, name: str) -> Path:
    """The real path of what the model asks for, if it may have that."""
    as_asked = Path(os.path.normpath(root / name))
    # First leniently, so that no error tells what exists. Then strictly, because the lenient kind
    # gives up at a loop of links and leaves the links after it unresolved.
    for strict in (False, True):
        target = Path(os.path.realpath(root / name, strict=strict))
        if not target.is_relative_to(root):
            raise ToolFailure(f"{name} is outside the project; give a path relative to its root.")
        if any(_is_withheld(root, path) for path in {as_asked, target}):
            raise _withheld(name)
    # A file system may open a file under another case or a short name, which no rule would match.
    for step in [target, *target.parents][: len(target.relative_to(root).parts)]:
        if step.name not in os.listdir(step.parent):
            raise ToolFailure(f"{name} is not spelled as in its directory's listing.")
    return target


def _withheld(name: str) -> ToolFailure:
    return ToolFailure(f"{name} is withheld, as are {_WHY_WITHHELD}. The user can attach a file.")


def _is_withheld(root: Path, path: Path) -> bool:
    return not _entry_filter(root, path.parent)(path)


def _entry_filter(root: Path, folder: Path) -> Callable[[Path], bool]:
    """Tells which of `folder`'s entries the model may see. It is none if `folder` is withheld."""
    from .gitignore import Rules, top_of  # here, as pathspec is slow to import

    secrets = Rules(any_case=True).with_lines("\n".join(_SECRET_NAMES.split()), Path(root.anchor))
    ignored, top = Rules(), top_of(root)

    def is_secret(path: Path) -> bool:
        if secrets.ignores(path):
            return True
        original = _MARKS_OF_A_COPY.sub("", path.name[:_LONGEST_NAME])
        is_named_so = secrets.ignores(path.parent / original) or _STAGE_FILE.fullmatch(original)
        return bool(is_named_so) and not os.path.isdir(path)

    def is_open(path: Path) -> bool:
        return not (is_secret(path) or ignored.ignores(path) or _is_git_folder(path))

    for step in [*reversed(folder.parents), folder]:
        if not is_open(step):
            return lambda _: False
        if step.is_relative_to(top):
            ignored = ignored.inside(step, is_top=step == top)
    return is_open


def _is_git_folder(path: Path) -> bool:
    """Under any name: a bare repository, or the folder that a `.git` file or link points to."""
    return os.path.isfile(path / "HEAD") and os.path.isdir(path / "objects")


def _holds_private_key(data: bytes) -> bool:
    # Without its NUL bytes, a key in UTF-16 looks like any other.
    return bool(_PRIVATE_KEY.search(data.replace(b"\0", b"")))


def _beginning(path: Path) -> bytes | None:
    """One byte more than may be sent, or `None` if it is not a regular file."""
    if not stat.S_ISREG(path.lstat().st_mode):
        return None
    with open(os.open(path, _FLAGS), "rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def _listing(root: Path, directory: Path) -> str:
    paths = filter(_entry_filter(root, directory), sorted(directory.iterdir()))
    lines = list(islice(filter(None, map(_entry, paths)), MAX_ENTRIES))
    if more := sum(1 for _ in paths):
        lines.append(f"(and {more} more)")
    return "\n".join(lines) or "(The directory is empty.)"


def _entry(path: Path) -> str | None:
    with suppress(OSError):  # then the model cannot read it either
        if path.is_dir() and not path.is_symlink():
            return path.name + "/"
        if _holds_private_key(_beginning(path) or b""):
            return None
    return path.name


def _text(path: Path, name: str) -> str:
    if (data := _beginning(path)) is None:
        raise ToolFailure(f"{name} is not a regular file.")
    if _holds_private_key(data):
        raise _withheld(name)
    if len(data) > MAX_FILE_BYTES:
        raise ToolFailure(f"{name} is over the limit of {MAX_FILE_BYTES >> 10} KiB.")
    text = decode(data, name)
    return text if text.strip() else "(The file is empty.)"
