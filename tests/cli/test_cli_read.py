"""`--read DIR`: what the model can and cannot get."""

import json
import os

import pytest

from rillet.testing import Reply, ToolCall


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
