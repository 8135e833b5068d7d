"""A small coding agent for the current folder.

    python examples/coding_agent.py "Make the tests pass" --check "pytest -q"

It asks before each change and each command, unless you give --yes. With --session it remembers
earlier tasks, with --mcp it also has an MCP server's tools, and with --trace it writes its spans
to a file. It needs the packages pydantic, mcp and opentelemetry-sdk.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

import rillet

SYSTEM = "You change the code in one folder. Read before you edit, and check your work."
MAX_OUTPUT = 20_000

Tools = list[rillet.Tool[..., Any]]


class Report(BaseModel):
    summary: str = Field(max_length=500)
    files_changed: list[str]
    done: bool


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
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.replace(old, new).encode())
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
    if call.name in ("list_files", "read_file"):
        return True
    say(f"Allow {call.name} {json.dumps(call.input, indent=2)}? [y/N]")
    return sys.stdin.readline().strip().lower() == "y" or "The user said no."


def show(event: rillet.Event) -> None:
    if event.type == "tool_result":
        say(f"{event.call.name}: {event.content if event.is_error else 'ok'}")
    elif event.type == "retry":
        say(f"Trying again: {event.cause}")


async def work(client: rillet.AsyncClient, tools: Tools, options: argparse.Namespace) -> Report:
    session: Path | None = options.session
    saved: Any = (
        json.loads(session.read_text()) if session and session.exists() else {"messages": []}
    )
    if "answer" in saved:
        say(f"Last time: {rillet.Message.from_dict(saved['answer']).text}")

    run = client.messages.run_tools(
        model=options.model,
        max_tokens=16_000,
        system=SYSTEM,
        messages=[*saved["messages"], {"role": "user", "content": options.task}],
        tools=tools,
        approve=lambda call: options.yes or ask_user(call),
        output_format=Report,
    )
    try:
        async with run:
            async for event in run.events():
                show(event)
            answer = await run.get_final_message()
        saved["answer"] = answer.to_dict()
        return answer.parsed_output
    finally:
        if session:  # after an error or Ctrl-C too, since the history is always valid
            session.write_text(json.dumps(saved | {"messages": run.messages}))
        usage = run.total_usage
        more = " or more" if usage.incomplete else ""
        say(f"Tokens: {usage.input_tokens or 0} in, {usage.output_tokens or 0} out{more}")


def trace_to(file: Path) -> None:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    exporter = ConsoleSpanExporter(out=file.open("a"), formatter=lambda s: s.to_json(None) + "\n")
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


async def main() -> int:
    parser = argparse.ArgumentParser(description="A small coding agent for the current folder.")
    parser.add_argument("task")
    parser.add_argument("--model", default="claude-sonnet-4-6")
    parser.add_argument("--check", help="the command that tests the project")
    parser.add_argument("--mcp", help="the command that starts an MCP server")
    parser.add_argument("--session", type=Path, help="a file that keeps the conversation")
    parser.add_argument("--trace", type=Path, help="a file for the spans")
    parser.add_argument("--yes", action="store_true", help="allow every call")
    options = parser.parse_args()
    if options.trace:
        trace_to(options.trace)
    async with rillet.AsyncClient() as client, AsyncExitStack() as stack:
        tools = folder_tools(Path.cwd().resolve(), options.check)
        if options.mcp:
            import mcp

            command, *args = shlex.split(options.mcp)
            server = mcp.Client(mcp.StdioServerParameters(command=command, args=args))
            tools += await rillet.mcp_tools(await stack.enter_async_context(server), prefix="mcp_")
        try:
            report = await work(client, tools, options)
        except rillet.Error as error:
            say(str(error))
            return 1
    print(report.model_dump_json(indent=2))
    return 0 if report.done else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
