"""Answer a question about the current folder: python examples/file_agent.py "What is this?" """

import sys
from pathlib import Path

import rillet

MAX_FILE_BYTES = 100_000


def ask(client: rillet.Client, folder: Path, question: str) -> str:
    folder = folder.resolve()

    def inside(path: str) -> Path:
        target = (folder / path).resolve()
        if not target.is_relative_to(folder):
            raise PermissionError(f"{path} is outside the folder")
        return target

    @rillet.tool(read_only=True)
    def list_files(path: str = ".") -> list[str]:
        """List what a folder holds.

        Args:
            path: The folder, relative to the project's.
        """
        return sorted(entry.name for entry in inside(path).iterdir())

    @rillet.tool(read_only=True)
    def read_file(path: str) -> str:
        """Read a text file.

        Args:
            path: The file, relative to the project's folder.
        """
        file = inside(path)
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than {MAX_FILE_BYTES} bytes")
        return file.read_text("utf-8-sig")

    with client.messages.run_tools(
        model="claude-sonnet-4-6",
        max_tokens=4096,
        tools=[list_files, read_file],
        messages=[{"role": "user", "content": question}],
    ) as run:
        for event in run.events():
            if event.type == "tool_result":
                print(f"called {event.call.name!r} with {event.call.input}", file=sys.stderr)
        return run.get_final_text()


if __name__ == "__main__":
    print(ask(rillet.Client(), Path.cwd(), sys.argv[1]))
