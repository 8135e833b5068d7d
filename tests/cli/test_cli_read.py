"""`--read DIR`: what the model can and cannot get."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rillet._cli.errors import CommandError
from rillet._cli.read_tool import read_tool
from rillet._tools.results import ToolFailure
from rillet.testing import Reply, ToolCall

BODY = "QUJD" * 16
PEM = f"-----BEGIN PRIVATE KEY-----\n{BODY}\n-----END PRIVATE KEY-----\n"


@pytest.fixture(autouse=True)
def own_git_settings(monkeypatch, home):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", os.devnull)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def visible(folder):
    """The files that listings lead to. They can be read, and no other file can."""
    tool = read_tool(str(folder))

    def listed(prefix):
        for name in tool(prefix or ".").split("\n"):
            if name.endswith("/"):
                yield from listed(prefix + name)
            elif name != "(The directory is empty.)":
                yield prefix + name

    found = set(listed(""))
    for name in found:
        tool(name)
    everything = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    for name in everything - found:
        with pytest.raises(ToolFailure, match="is withheld"):
            tool(name)
    return found


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/src").mkdir(parents=True)
    (tmp_path / "project/src/a.txt").write_text("inside")
    (tmp_path / "project-private").mkdir()
    (tmp_path / "project-private/secret").write_text("classified")
    return tmp_path / "project"


@pytest.fixture
def read(server, run, project):
    def read(*paths):
        calls = [ToolCall("Read", {"file_path": str(path)}) for path in paths]
        server.add(Reply("Looking.", *calls), Reply("Done."))
        done = run("hi", "--read", "project", "--conversation", "c.json")
        assert (done.returncode, done.stdout) == (0, "Looking.\n\nDone.\n")
        return server.requests[-1].body["messages"][-1]["content"]

    return read


@pytest.mark.slow
def test_files_and_listings_inside(read, project, server, tmp_path):
    (project / "link").symlink_to("src/a.txt")
    results = read("src/a.txt", "src/../link", project / "src/a.txt", ".")
    assert [result["content"] for result in results] == ["inside"] * 3 + ["link\nsrc/"]
    [tool] = server.requests[0].body["tools"]
    assert tool["name"] == "Read" and "256 KiB" in tool["description"]
    saved = json.loads((tmp_path / "c.json").read_bytes())["messages"]
    assert [message["role"] for message in saved] == ["user", "assistant"] * 2


def test_no_path_leads_outside(read, project, tmp_path):
    private = tmp_path / "project-private"
    (project / "file").symlink_to(private / "secret")
    (project / "folder").symlink_to(private)
    (project / "loop").symlink_to("loop")
    results = read(
        "../project-private/secret",
        private / "secret",
        "..",
        "file",
        "folder",
        "folder/secret",
        "loop/../folder/secret",
        "src/a.txt\0",
    )
    assert [result.get("is_error") for result in results] == [True] * 8
    assert "classified" not in str(results)


@pytest.mark.slow
def test_what_cannot_be_read_says_why(read, project):
    (project / "fits").write_bytes(b"x" * (256 << 10))
    (project / "large").write_bytes(b"x" * ((256 << 10) + 1))
    (project / "binary").write_bytes(b"a\0b")
    os.mkfifo(project / "fifo")
    fits, *refused = read("fits", "large", "binary", "fifo", "missing")
    assert len(fits["content"]) == 256 << 10
    causes = ["limit of 256 KiB", "not UTF-8 text", "not a regular file", "no such file"]
    for result, cause in zip(refused, causes, strict=True):
        assert result["is_error"] and cause in result["content"]


def test_no_path_leads_to_what_is_withheld(read, project):
    secrets = [".env", ".git/config", "local.toml", "out/log", "src/dev"]
    write(project, dict.fromkeys(secrets, "hunter2") | {".gitignore": "local.toml\nout/"})
    write(project, {"notes": PEM.replace(BODY, "hunter2")})
    links = {"a": ".env", "b": ".git", "c": "out", "d": "notes", "e": "a", "src/.env": "dev"}
    for name, target in links.items():
        (project / name).symlink_to(target)
    (project / "loop").symlink_to("loop")
    paths = [".env", "./.env", "src/../.env", "../project/.env", project / ".env", ".ENV", ".env/"]
    paths += [".git", ".GIT/config", ".git/missing", "local.toml", "out//log", "out/../out/log"]
    paths += [*links, "b/config", "c/log", "b/../.env", "loop/../a"]
    results = read(*paths)
    assert [result.get("is_error") for result in results] == [True] * len(paths)
    assert all("is withheld" in result["content"] for result in results[:-1])
    assert "hunter2" not in str(results)


def test_secrets_are_known_by_name_at_any_depth(tmp_path):
    withheld = """.env .env.local .ENV.Production prod.env .envrc a/.env/x .git/HEAD sub/.git
        id_rsa id_ed25519_work tls/server.key server.PEM a.p12 .netrc .npmrc .pypirc .pgpass
        .git-credentials .aws/config .ssh/config .docker/config.json .kube/config credentials.json
        terraform.tfstate .bash_history mirror.git/HEAD mirror.git/objects/pack"""
    ordinary = """.github/workflows/ci.yml .gitignore .gitattributes .env.example env.py id_rsa.pub
        environment.yml credentials/__init__.py secrets.py keys.py .docker/Dockerfile config.json
        my.env/main.py"""
    prefixes = ("", "deep/er/")
    for prefix in prefixes:
        write(tmp_path / prefix, dict.fromkeys(f"{withheld} {ordinary}".split(), "x"))
    assert visible(tmp_path) == {prefix + name for prefix in prefixes for name in ordinary.split()}


def test_private_keys_are_known_by_content(tmp_path):
    keys = [
        *(PEM.replace("PRIVATE", f"{kind} PRIVATE") for kind in ("RSA", "OPENSSH", "ENCRYPTED")),
        PEM.replace("\n", "\r\n").encode("utf-16"),
        PEM.replace("\n", " "),
        "Some notes.\n" * 10_000 + PEM,
        json.dumps({"type": "service_account", "private_key": PEM}),
        "key: |\n  " + PEM.replace("\n", "\n  "),
        f'key = ("-----BEGIN EC PRIVATE KEY-----\\n"\n       "{BODY}")',
        f"-----BEGIN PGP PRIVATE KEY BLOCK-----\n\n{BODY}",
        "PuTTY-User-Key-File-3: ssh-ed25519",
        "AGE-SECRET-KEY-1" + "Q" * 58,
        "    client-key-data: LS0tLS1CRUdJTi",
    ]
    ordinary = {
        "parse.py": 'if line == "-----BEGIN PRIVATE KEY-----":\n    return True',
        "guide.md": PEM.replace(BODY, "..."),
        "site.crt": PEM.replace("PRIVATE KEY", "CERTIFICATE"),
    }
    write(tmp_path, {f"{number}.txt": key for number, key in enumerate(keys)} | ordinary)
    assert visible(tmp_path) == ordinary.keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ignore_file_from_windows_and_outside_a_repository(tmp_path, encoding):
    rules = "é\r\n[z-a]\r\n[oops\r\nd\\   \r\nout/\r\n*.log \r\n!b.log".encode(encoding)
    write(
        tmp_path, {".gitignore": rules} | dict.fromkeys(["é", "d ", "out/a", "a.log", "b.log"], "x")
    )
    assert visible(tmp_path) == {".gitignore", "b.log"}


def test_the_rules_above_a_subfolder_count_up_to_the_repository(tmp_path):
    rules = {".gitignore": "*", "repo/.git/info/exclude": "a", "repo/.gitignore": "/x/y/b\nd"}
    write(tmp_path, rules | {"repo/x/.gitignore": "c\n!d"})
    write(tmp_path / "repo/x/y", dict.fromkeys("abcde", "x"))
    assert visible(tmp_path / "repo/x/y") == {"d", "e"}


def test_a_worktree_and_a_submodule_have_their_excludes_elsewhere(tmp_path):
    write(tmp_path / "main/.git", {"info/exclude": "a", "worktrees/w/commondir": "../..\n"})
    write(tmp_path / "main/.git", {"modules/sub/info/exclude": "/b"})
    links = {".git": "gitdir: ../main/.git/worktrees/w\n"}
    links["sub/.git"] = f"gitdir: {tmp_path}/main/.git/modules/sub\n"
    write(tmp_path / "w", links | dict.fromkeys(["a", "b", "sub/b", "sub/c"], "x"))
    assert visible(tmp_path / "w") == {"b", "sub/c"}


@pytest.mark.parametrize(
    "files",
    [
        {".config/git/ignore": "a"},
        {".gitconfig": "[user]\n\tname = x\n[core]\n\texcludesFile = ~/mine ; why", "mine": "a"},
        {".config/git/config": '[core] excludesfile="~/my #1"\r\n', "my #1": "a"},
        {
            ".gitconfig": '[includeIf "gitdir:/"]\npath = more',
            "more": "[include]\npath = more\n[core]\nexcludesfile = ~/mine",
            "mine": "a",
        },
        {".gitconfig": "[core]\nignoreCase = true", ".config/git/ignore": "A"},
    ],
)
def test_the_global_ignore_file(tmp_path, home, files):
    write(home, files)
    write(tmp_path, dict.fromkeys([".git/HEAD", "a", "b"], "x"))
    assert visible(tmp_path) == {"b"}


def test_a_name_that_the_listing_lacks_is_refused(tmp_path, monkeypatch):
    """As where the file system ignores case, and opens `local.toml` for `LOCAL.TOML`."""
    write(tmp_path, {".gitignore": "local.toml", "LOCAL.TOML": "hunter2"})
    monkeypatch.setattr(os, "listdir", lambda _: [".gitignore", "local.toml"])
    with pytest.raises(ToolFailure):
        read_tool(str(tmp_path))("LOCAL.TOML")


def test_a_rule_added_during_a_chat_counts(tmp_path):
    tool = read_tool(str(tmp_path))
    write(tmp_path, {"a": "x"})
    assert tool("a") == "x"
    write(tmp_path, {".gitignore": "a"})
    assert tool(".") == ".gitignore"


def test_a_long_listing_counts_nothing_that_is_withheld(tmp_path):
    write(tmp_path, {f"{n}{suffix}": "x" for n in range(1003) for suffix in ("", ".env")})
    *names, last = read_tool(str(tmp_path))(".").split("\n")
    assert (len(names), last) == (1000, "(and 3 more)")


@pytest.mark.parametrize("name", [".git", ".git/hooks", "link", "out/docs", ".ssh"])
def test_a_withheld_directory_cannot_be_the_root(tmp_path, name):
    write(tmp_path, dict.fromkeys([".git/hooks/a", "out/docs/a", ".ssh/a", ".gitignore"], "out"))
    (tmp_path / "link").symlink_to(".git/hooks")
    with pytest.raises(CommandError, match="Send a file with -a"):
        read_tool(str(tmp_path / name))


def test_a_withheld_file_can_be_attached(run, project):
    write(project, {".env": "hunter2"})
    assert "hunter2" in run("hi", "--read", "project", "-a", "project/.env", "--dry-run").stdout


def test_the_tool_of_a_saved_conversation_is_recognised(run, tmp_path):
    description = (
        "Read a UTF-8 text file of up to 256 KiB in the user's project, or list a directory there."
    )
    saved = {"tools": [{"name": "Read", "description": description}], "messages": []}
    write(tmp_path, {"c.json": json.dumps(saved)})
    assert "tools" not in json.loads(run("hi", "--conversation", "c.json", "--dry-run").stdout)


GLOBS = ["a", "b", "B", "*", "**", "*.log", "?", "[ab]", "[!a]*", "[[:digit:]]*", "\\#c", "d\\ "]
PATTERNS = st.tuples(
    st.sampled_from(["", "", "!", "!", "/", "!/", "#"]),
    st.lists(st.sampled_from(GLOBS), min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", "  "]),
).map("".join)
RULE_FILES = [".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude"]
TREE = [
    folder + name
    for folder in ("", "a/", "b/", "a/a/", "a/b/", "a/b/a/")
    for name in ("B", "1.log", "#c", "d ")
]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="git is the judge")
@settings(max_examples=100, phases=[Phase.generate])  # shrinking would take minutes
@given(st.fixed_dictionaries(dict.fromkeys(RULE_FILES, st.lists(PATTERNS, max_size=5))))
def test_exactly_what_git_ignores_is_withheld(rules):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "init", "-q", "--template=", folder], check=True)
        files = {name: "\n".join(lines) for name, lines in rules.items()}
        write(Path(folder), dict.fromkeys(TREE, "x") | files)
        command = ["git", "ls-files", "-z", "--others", "--exclude-standard"]
        kept = subprocess.check_output(command, cwd=folder, text=True).split("\0")[:-1]
        assert visible(Path(folder)) == set(kept)
