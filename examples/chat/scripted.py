"""A stand-in for Claude, so that the chat can be tried without a key."""

import rillet
from rillet.testing import Cut, FakeServer, Reply, Request, ToolCall

RIVERS = """\
No river is perfectly straight to begin with. A fallen tree or a patch of soft ground nudges the \
current toward one bank, and from then on the bend makes itself.

Water runs fastest along the outside of a curve, where it cuts the bank away. On the inside it \
slows down and drops its sand. So one bank retreats while the other advances, and the loop grows \
wider year by year.

In the end the loop almost meets itself. A flood breaks through the narrow neck, the river takes \
the short way, and the old bend is left behind as an oxbow lake."""

CUT = """\
This answer is about to have an accident. The connection to the model breaks in the middle of this \
very sentence, rillet asks for the rest, and you get every word exactly once.

You can do worse to it yourself. Reload the page while I write, open it in a second tab, or stop \
the server and start it again. The answer goes on from where it was."""

OTHER = """\
I am only a script, so I cannot answer that. Ask me why rivers meander, to send a postcard, or to \
drop the connection.

To talk to Claude, set ANTHROPIC_API_KEY and start the server again."""


def _saying(*content: str | ToolCall) -> Reply:
    return Reply(*content, delta_size=5, delay=0.05)


def _respond(request: Request) -> Reply | tuple[Cut, Reply]:
    turns = request.body["messages"]
    is_continuing = False
    while "<anchor>" in str(turns[-1]) or "was cut off" in str(turns[-1]):
        turns, is_continuing = turns[:-2] or [{"content": ""}], True
    last = turns[-1]["content"]
    if isinstance(last, list) and last[-1]["type"] == "tool_result":
        if last[-1].get("is_error"):
            return _saying("Very well. The postcard stays in the drawer.")
        return _saying("Done. Ada should have it by Thursday, if the ferry is running.")
    question = str(last).lower()
    if "postcard" in question:
        postcard = {"to": "Ada", "message": "Greetings from the river. Wish you were here!"}
        call = ToolCall("send_postcard", postcard, id=f"toolu_{len(turns)}")
        return _saying("Gladly. Here is what I would write.", call)
    if "connection" in question:
        return _saying(CUT) if is_continuing else (Cut(after="in the middle"), _saying(CUT))
    return _saying(RIVERS if "river" in question else OTHER)


def client(journal: rillet.Journal) -> rillet.AsyncClient:
    return FakeServer(respond=_respond).async_client(journal=journal, retry=rillet.Retry())
