"""A small coding agent for the current folder.

    python examples/coding_agent.py "Make the tests pass" --check "pytest -q"

It asks before each change and each command, unless you give --yes. Stop it in any way, even while
it asks, and the same command goes on from there. So does the command without a task.

It remembers the folder's earlier tasks, and another --session begins afresh. All that is in a
journal outside the folder, where its file tools cannot reach. The --check command and an --mcp
server can reach whatever you can. With --trace it writes its spans to a file.

It needs the packages pydantic, mcp and opentelemetry-sdk.
"""

import argparse
import asyncio
import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import BaseModel, Field

import rillet

SYSTEM = "You change the code in one folder. Read before you edit, and check your work."
MAX_OUTPUT = 20_000

Tools = list[rillet.Tool[..., Any]]


class Report(BaseModel):
    summary: str = Field(max_length=500)
    files_changed: list[str]
    done: bool


def save(file: Path, data: bytes) -> None:
    """A kill must not leave half of the user's file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=".edit-", delete=False) as new:
        new.write(data)
    shutil.copymode(file, new.name)
    os.replace(new.name, file)


def folder_tools(folder: Path, check: str | None) -> Tools:
    def inside(path: str) -> Path:
        target = (folder / path).resolve()
        if not target.is_relative_to(folder):
            raise PermissionError(f"{path} is outside the folder")
        return target

    def list_files(path: str = ".") -> list[str]:
        """List what a folder holds."""
        return sorted(entry.name + "/" * entry.is_dir() for entry in inside(path).iterdir())

    def read_file(
        path: str,
        first_line: Annotated[int, Field(ge=1)] = 1,
        lines: Annotated[int, Field(ge=1, le=500)] = 200,
    ) -> str:
        """Read some lines of a text file."""
        every = inside(path).read_bytes().decode().splitlines(keepends=True)
        return "".join(every[first_line - 1 :][:lines])[:MAX_OUTPUT]

    def edit_file(path: str, old: str, new: str) -> str:
        """Replace one piece of a file's text.

        Args:
            old: Text that the file holds exactly once. Leave it empty to create a file.
        """
        file = inside(path)
        text = file.read_bytes().decode() if file.exists() else ""
        if text.count(old) != 1:
            raise ValueError(f"old must occur once in {path}, not {text.count(old)} times")
        if file.exists() and not os.access(file, os.W_OK):
            raise PermissionError(f"{path} is read-only")
        save(file, text.replace(old, new).encode())
        return "Saved."

    def run_check() -> dict[str, Any]:
        """Run the project's tests."""
        command = shlex.split(check or "")
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=300
        )
        output = (done.stdout + done.stderr).decode(errors="replace")
        return {"exit_status": done.returncode, "output": output[-MAX_OUTPUT:]}

    return [
        rillet.Tool(list_files, strict=True, read_only=True),
        rillet.Tool(read_file, strict=True, read_only=True),
        rillet.Tool(edit_file, strict=True, requires_approval=True),
        *([rillet.Tool(run_check, strict=True, requires_approval=True)] if check else []),
    ]


def say(text: str) -> None:
    """The model's words may hold terminal controls."""
    print("".join(c if c.isprintable() or c == "\n" else "?" for c in text), file=sys.stderr)


def ask_user(call: rillet.ToolUseBlock) -> bool | str:
    say(f"Allow {call.name} {json.dumps(call.input, indent=2)}? [y/N]")
    if not (reply := sys.stdin.readline()):
        raise EOFError("Nobody answered. Run this again to be asked again.")
    return reply.strip().lower() == "y" or "The user said no."


def show(event: rillet.Event) -> None:
    if event.type == "tool_result":
        say(f"{event.call.name}: {event.content if event.is_error else 'ok'}")
    elif event.type == "retry":
        say(f"Trying again: {event.cause}")


def digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


async def choose_run(
    client: rillet.AsyncClient, session: str, task: str | None
) -> tuple[str, list[Any] | None]:
    """A run's id, and its opening messages if it is new. An id is SESSION/NUMBER/TASK."""
    earlier = await client.runs.list(prefix=f"{session}/")
    last = earlier[-1] if earlier else None
    if task is None:
        if last is None:
            raise rillet.UsageError("There is nothing to go on with. Give a task.")
        return last.id, None
    if last and last.status in ("running", "interrupted", "waiting"):
        if last.id.endswith(digest(task)):
            return last.id, None
        say("The last task is left unfinished.")
        await client.runs.cancel(last.id)
    stored = await client.runs.get(last.id) if last else None
    number = int(stored.id.split("/")[1]) + 1 if stored else 1
    history = stored.messages if stored else []
    for old in earlier[:-1]:  # the last run has all of their messages
        await client.runs.delete(old.id)
    return f"{session}/{number:09}/{digest(task)}", [*history, {"role": "user", "content": task}]


async def work(client: rillet.AsyncClient, tools: Tools, options: argparse.Namespace) -> Report:
    session = digest(str(Path.cwd()), options.session)
    run_id, messages = await choose_run(client, session, options.task)
    if messages is None:
        say("Going on with the last task.")
        run = client.runs.resume(run_id, tools=tools, output_format=Report)
    else:
        run = client.messages.run_tools(
            model=options.model,
            max_tokens=16_000,
            system=SYSTEM,
            messages=messages,
            tools=tools,
            output_format=Report,
            run_id=run_id,
        )
    shown = 0
    try:
        while True:
            try:
                async with run:
                    count = 0
                    async for event in run.events():
                        count += 1
                        if count > shown:  # a run that is resumed gives its old events again
                            shown = count
                            show(event)
                    return (await run.get_final_message()).parsed_output
            except rillet.ApprovalPending as pending:
                for call in pending.calls:
                    if call.name not in [tool.name for tool in tools]:
                        problem = f"The task waits to call {call.name}, which it now lacks."
                        advice = "Give the same --check and --mcp as before."
                        raise rillet.UsageError(f"{problem} {advice}") from None
                    await client.runs.approve(run_id, call.id, options.yes or ask_user(call))
                run = client.runs.resume(run_id, tools=tools, output_format=Report)
    finally:
        usage = run.total_usage
        more = " or more" if usage.incomplete else ""
        say(f"Tokens: {usage.input_tokens or 0} in, {usage.output_tokens or 0} out{more}")


def open_journal(file: Path, folder: Path) -> rillet.Journal:
    """The model must not read other folders' tasks, nor write its own approvals."""
    file = file.expanduser().resolve()
    if any(parent.exists() and parent.samefile(folder) for parent in file.parents):
        raise rillet.UsageError(f"The agent could edit {file}. Give a --journal outside {folder}.")
    file.parent.mkdir(parents=True, exist_ok=True)
    return rillet.Journal(file, lease=2, keep=None)


def trace_to(file: Path) -> None:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    exporter = ConsoleSpanExporter(out=file.open("a"), formatter=lambda s: s.to_json(None) + "\n")
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


async def main() -> int:
    journal = platformdirs.user_data_path("rillet-coding-agent") / "runs.db"
    parser = argparse.ArgumentParser(description="A small coding agent for the current folder.")
    parser.add_argument("task", nargs="?", help="leave it out to go on with the last one")
    parser.add_argument("--model", default="claude-sonnet-4-6")
    parser.add_argument("--check", help="the command that tests the project")
    parser.add_argument("--mcp", help="the command that starts an MCP server")
    parser.add_argument("--session", default="main", help="the name of a conversation")
    parser.add_argument("--journal", type=Path, default=journal, help="default: %(default)s")
    parser.add_argument("--trace", type=Path, help="a file for the spans")
    parser.add_argument("--yes", action="store_true", help="allow every call")
    options = parser.parse_args()
    if options.trace:
        trace_to(options.trace)
    folder = Path.cwd().resolve()
    tools = folder_tools(folder, options.check)
    async with AsyncExitStack() as stack:
        if options.mcp:
            import mcp

            command, *args = shlex.split(options.mcp)
            server = mcp.Client(mcp.StdioServerParameters(command=command, args=args))
            connection = await stack.enter_async_context(server)
            for tool in await rillet.mcp_tools(connection, prefix="mcp_"):
                tool.requires_approval = True
                tools.append(tool)
        try:
            async with rillet.AsyncClient(journal=open_journal(options.journal, folder)) as client:
                report = await work(client, tools, options)
        except (rillet.Error, EOFError, OSError) as error:
            say(str(error))
            return 1
    print(report.model_dump_json(indent=2))
    return 0 if report.done else 1


if __name__ == "__main__":
    # Nothing is left to save, so Ctrl-C may end the process as abruptly as SIGTERM does.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(asyncio.run(main()))
