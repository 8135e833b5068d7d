"""`rillet demo`: the real client against a scripted server that misbehaves."""

import os

import click

import rillet

from ..options import flag
from ..output.choose import open_display
from ..output.reporter import Reporter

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


@rillet.tool(name="Read")
def _read(file_path: str) -> str:
    """Read a file of the project."""
    return {"/pom.xml": _POM}[file_path]


@click.command()
@flag("--plain", help="Do not render Markdown on a terminal.")
def demo(plain: bool) -> None:
    """Watch a scripted answer survive a rate limit and a dropped connection.

    It needs no key and no network.
    """
    from rillet.testing import Cut, FakeServer, Reply, Status, ToolCall

    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[name]
    call = ToolCall("Read", {"file_path": "/pom.xml"})
    script = (
        Status(429, "Scripted rate limit", retry_after=2),
        Reply("I'll read the build file first.", call, delta_size=5, delay=0.06),
        Cut(after="drops in the middle"),
        Reply(_ANSWER, delta_size=6, delay=0.03),
    )
    with FakeServer(*script) as server, open_display(markdown=not plain) as display:
        display.note("This demo is scripted: the real client, a fake server on loopback, no model.")
        display.note(f"> {_QUESTION}")
        run = server.client(retry=rillet.Retry()).messages.run_tools(
            model="scripted",
            max_tokens=1024,
            messages=[{"role": "user", "content": _QUESTION}],
            tools=[_read],
        )
        Reporter(display, counts_fragments=True).follow(run)
        display.note(
            f"{len(server.requests)} requests: a 429 waited out, a tool call answered, "
            "a cut answer mended."
        )
