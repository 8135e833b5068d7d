"""Reading a UI message stream."""

import json


def frames_in(lines):
    """Each chunk, with its id."""
    id = None
    for line in lines:
        if line.startswith("id: "):
            id = line.removeprefix("id: ")
        elif line.startswith("data: {"):
            yield id, json.loads(line.removeprefix("data: "))


def frames_of(response):
    assert response.status_code == 200, response.text
    assert response.text.endswith("data: [DONE]\n\n")
    return [*frames_in(response.text.split("\n"))]


def chunks_of(response):
    """All but the statuses."""
    return [chunk for _, chunk in frames_of(response) if not chunk.get("transient")]


def text_of(frames):
    steps = []
    for _, chunk in frames:
        if chunk["type"] == "start-step":
            steps.append("")
        elif chunk["type"] == "reset-step":
            steps[-1] = ""
        elif chunk["type"] == "text-delta":
            steps[-1] += chunk["delta"]
    return "".join(steps)


def read_until(frames, text):
    read = []
    for frame in frames:
        read.append(frame)
        if text in text_of(read):
            return read
    raise AssertionError(f"{text!r} never came: {read}")


def after(frame):
    return {"last-event-id": frame[0]}
