"""`rillet replay` and `rillet demo`: the real client, on a recording or a script, with no key."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import click
import webencodings

import rillet

from ..display import say
from ..errors import CommandError, ExitCode, cause, exit_code
from ..inputs import name_of, read_bytes
from ..options import PATH, Options, display_options, json_options, plain_option
from ..reporter import Reporter, error_event, open_display


@click.command()
@click.argument("file", type=PATH)
@json_options
@display_options
def replay(file: str, **given: Any) -> ExitCode:
    """Play a stream that --record or curl saved, and list each notice.

    A notice says how the server broke the protocol. It needs no key. FILE may be - for
    standard input.
    """
    import rillet.testing

    options, code = Options(**given), ExitCode.OK
    for stream in rillet.testing.replay(_read_recording(file)):
        try:
            with (
                error_event(options),
                open_display(options.markdown) as display,
                Reporter(display, options) as reporter,
            ):
                reporter.follow(stream)
        except rillet.Error as error:  # a chat goes on after a failed call, and so may its record
            say(cause(error))
            code = exit_code(error)
    return code


def _read_recording(path: str) -> bytes:
    data, name = read_bytes(path), name_of(path)
    text, encoding = webencodings.decode(data, "utf-8", "replace")
    if encoding.name != "utf-8":  # UTF-8 stays as it is: a cut stream may end inside a character
        data = text.encode()
    is_from_bedrock = b":message-type" in data[:256]
    if b"\0" in data[:64] and not is_from_bedrock:
        raise CommandError(f"{name} is binary or compressed, and a recording is text.")
    if not data.strip():
        raise CommandError(f"{name} is empty.")
    return data


_QUESTION = "What does /pom.xml build, and what does it need?"
_POM = """\
<project>
  <artifactId>tide-tables</artifactId>
  <version>1.4.0</version>
  <properties>
    <maven.compiler.release>21</maven.compiler.release>
  </properties>
  <dependencies>
    <dependency><artifactId>jackson-databind</artifactId></dependency>
    <dependency><artifactId>junit-jupiter</artifactId><scope>test</scope></dependency>
  </dependencies>
</project>
"""
_ANSWER = """\
Worker 1 is killed halfway through this sentence, and worker 2 goes on from the same letter.

## tide-tables 1.4.0

It builds one JAR for **Java 21**, and it has two dependencies:

| Dependency | Scope | Used for |
|---|---|---|
| `jackson-databind` | compile | Reading and writing JSON |
| `junit-jupiter` | test | The unit tests |

The connection drops in the middle of this sentence, yet no word of it is lost or doubled.

```sh
mvn package && ls "target/tide-tables-1.4.0.jar"  # build it
```
"""
_KILLED_AFTER = "killed halfway"
_LEASE_SECONDS = 1


@rillet.tool(name="Read")
def _read(file_path: str) -> str:
    """Read a file of the project."""
    return {"/pom.xml": _POM}[file_path]


def _call(url: str, journal: str) -> "rillet.Run":
    """Both workers make this same call."""
    client = rillet.Client(base_url=url, journal=rillet.Journal(journal, _LEASE_SECONDS))
    return client.messages.run_tools(
        model="scripted",
        max_tokens=1024,
        messages=[{"role": "user", "content": _QUESTION}],
        tools=[_read],
        run_id="demo",
        timeout=5,  # on a busy machine worker 2 may take over early, and meet the stall itself
    )


@contextmanager
def _first_worker(url: str, journal: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Another process, which has begun the run."""
    program = f"import sys, {__name__} as demo; demo._call(*sys.argv[1:]).until_done()"
    runs = rillet.Client(journal=rillet.Journal(journal)).runs
    with subprocess.Popen(
        [sys.executable, "-P", "-c", program, url, journal],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # or Ctrl-Z would cost it its lease
    ) as worker:
        try:
            while not runs.list():
                if worker.poll() is not None:
                    raise CommandError("The demo's worker did not start.", ExitCode.FAILED)
                time.sleep(0.02)
            yield worker
        finally:
            worker.kill()
            worker.wait()


@click.command()
@plain_option
def demo(plain: bool) -> None:
    """Watch a scripted answer survive a rate limit, a dropped connection and a killed process.

    It needs no key and no network.
    """
    from rillet.testing import Cut, FakeServer, Reply, Stall, Status, ToolCall

    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[name]
    os.environ["no_proxy"] = "*"
    call = ToolCall("Read", {"file_path": "/pom.xml"})
    script = (
        Status(429, "Scripted rate limit", retry_after=2),
        Reply("I'll read the build file first.", call, delta_size=5, delay=0.06),
        Stall(after=_KILLED_AFTER),
        Cut(after="drops in the middle"),
        Reply(_ANSWER, delta_size=6, delay=0.03),
    )
    with (
        TemporaryDirectory(prefix="rillet-demo-", ignore_cleanup_errors=True) as folder,
        FakeServer(*script) as server,
        _first_worker(server.url, journal := os.path.join(folder, "runs.db")) as worker,
        open_display(markdown=not plain) as display,
        _call(server.url, journal) as run,
    ):
        display.note("This demo is scripted: the real client, a fake server on loopback, no model.")
        display.note("Worker 1 is another process. This one, worker 2, follows it in a journal.")
        display.note(f"> {_QUESTION}")
        reporter = Reporter(display, Options())
        for event in run.events():
            reporter.event(event)
            if worker.returncode is None and _KILLED_AFTER in run.snapshot.text:
                worker.kill()
                worker.wait()
                display.warn(f"kill -9 {worker.pid}: worker 1 is dead, so worker 2 takes over.")
                display.status("taking over", _LEASE_SECONDS)
        display.note(
            f"{len(server.requests)} requests: a 429 waited out, a tool run once, "
            "a cut answer mended, a killed worker replaced."
        )
