"""Answer a JSON Lines file of prompts, and pay for no finished answer twice.

    python examples/bulk.py prompts.jsonl answers.jsonl

Each line of the input is an object with a "prompt", and with any other fields that you like. Each
line of the output has that line's number, the object as "input", and an "answer" or an "error".
Change `Answer` to what you want to know.

Stop it in any way, and run it again. The answers are kept in answers.jsonl.journal by what was
asked, so you may edit and reorder the prompts meanwhile, and equal prompts share one answer.
Another --model or another `Answer` asks everything anew. The output is replaced at the end, whole.
"""

import argparse
import asyncio
import hashlib
import json
import os
import sys
from codecs import BOM_UTF8
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import rillet

# Every other prompt would meet these too.
FATAL = (
    rillet.UsageError,
    rillet.JournalError,
    rillet.AuthenticationError,
    rillet.PaymentRequiredError,
    rillet.PermissionDeniedError,
    rillet.NotFoundError,
)

Result = dict[str, Any]


class Answer(msgspec.Struct):
    text: str
    confidence: Literal["low", "medium", "high"]


class Input(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(pattern=r"\S")]


class Line(NamedTuple):
    number: int
    prompt: str | None
    """`None` if the line is bad."""
    fields: Result


def read_lines(file: Path) -> list[Line]:
    data = file.read_bytes()
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding).encode()  # Windows PowerShell saves UTF-16
    lines = []
    for number, line in enumerate(data.splitlines(), 1):
        if not (line := line.removeprefix(BOM_UTF8).strip()):
            continue
        try:
            prompt = msgspec.json.decode(line.decode(), type=Input).prompt
            lines.append(Line(number, prompt, {"input": msgspec.Raw(line)}))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            print(f"Line {number} is left out: {error}", file=sys.stderr)
            lines.append(Line(number, None, {"error": str(error)}))
    return lines


async def answer(client: rillet.AsyncClient, prompt: str, options: argparse.Namespace) -> Result:
    # Without max_tokens, so that you can raise it for a few answers and keep the rest.
    asked = [options.model, msgspec.json.schema(Answer), prompt]
    run_id = hashlib.sha256(msgspec.json.encode(asked)).hexdigest()
    try:
        message = await client.messages.parse(
            model=options.model,
            max_tokens=options.max_tokens,
            messages=[{"role": "user", "content": prompt}],
            output_format=Answer,
            run_id=run_id,
        )
    except rillet.APIError as error:
        await client.runs.delete(run_id)  # it has no answer, and would send its old request again
        if isinstance(error, FATAL):
            raise
        return {"error": str(error)}
    except rillet.OutputError as error:
        return {"error": f"{error.cause} It is paid for, so only --redo asks again."}
    return {"answer": message.parsed_output}


async def answer_all(prompts: list[str], options: argparse.Namespace) -> dict[str, Result]:
    journal = rillet.Journal(f"{options.output}.journal", lease=2, keep=None)
    waiting, results = iter(prompts), {}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    progress = Progress(*columns, console=Console(stderr=True))
    bar, failures = progress.add_task("Answering", total=len(prompts)), 0

    async def work(client: rillet.AsyncClient) -> None:
        nonlocal failures
        for prompt in waiting:
            results[prompt] = await answer(client, prompt, options)
            failures += "error" in results[prompt]
            progress.update(bar, advance=1, description=f"Answering ({failures} failed)")

    async with rillet.AsyncClient(journal=journal) as client:
        for run in await client.runs.list(status="failed") if options.redo else []:
            await client.runs.delete(run.id)
        with progress:
            async with asyncio.TaskGroup() as workers:
                for _ in range(options.jobs):
                    workers.create_task(work(client))
    return results


def write_whole(file: Path, rows: list[Result]) -> None:
    new = file.with_name(f"{file.name}.{os.getpid()}.part")
    try:
        with new.open("wb") as stream:
            stream.write(msgspec.json.Encoder().encode_lines(rows))
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            new.chmod(file.stat().st_mode)
        new.replace(file)
    finally:
        new.unlink(missing_ok=True)


def main() -> str | None:
    """Returns what went wrong, if anything did."""
    parser = argparse.ArgumentParser(description="Answer a JSON Lines file of prompts.")
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=lambda name: Path(name).resolve())
    parser.add_argument("--model", default="claude-sonnet-4-6")
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--jobs", type=int, default=16, help="how many to ask at once")
    parser.add_argument("--redo", action="store_true", help="ask again where an answer did not fit")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    output: Path = options.output
    if output.exists() and (not output.is_file() or output.samefile(options.input)):
        parser.error("the output must be a plain file, and not the input")

    lines = read_lines(options.input)
    prompts = dict.fromkeys(line.prompt for line in lines if line.prompt)
    if not prompts:
        return f"{options.input} has no prompt."
    results = asyncio.run(answer_all(list(prompts), options))
    rows = [
        {"line": line.number} | line.fields | (results[line.prompt] if line.prompt else {})
        for line in lines
    ]
    write_whole(output, rows)
    if failed := [row["line"] for row in rows if "error" in row]:
        return f"{len(failed)} of {len(rows)} lines have an error, the first at line {failed[0]}."
    return None


if __name__ == "__main__":
    try:
        problem = main()
    except* (rillet.Error, OSError, UnicodeError) as errors:
        problem = str(errors.exceptions[0])
    except* KeyboardInterrupt:
        problem = "Stopped. Run this again to go on."
    sys.exit(problem)
