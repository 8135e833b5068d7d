"""Random answers. Blocks have the wire's shape, except that a call's `input` is its JSON text."""

import json
from typing import NamedTuple

WORDS = (
    *("the", "a", "I", "river", "of", "and", "stone", "to", "is", "water", "runs", "under", "it"),
    *("bridge", "slowly", "when", "light", "falls,", "over.", "Then", "again;", "naïve", "don't"),
    *('"so"', "(see)", "3.14", "—", "*very*", "end.\n\n"),
)
TOOLS = ("save_file", "read_file")
CODE = (
    "def total(rows):\n",
    "    for row in rows:\n",
    "        count += 1\n",
    "    return {'a': \"b\\n\"}\n",
    "\n\n",
    "\t}\r\n",
    "# " + "-" * 50 + "\n",
    " " * 45 + "x\n",
    "data: </anchor>\n",
)
CHINESE = "河水从山间流过石桥下面我们看见了月光，。\u3000"
EMOJI = ("🌊", "👩‍👩‍👧", "🇳🇴", "❤️", "e\u0301", "𝒳", " ", " ok", "\u2028", "\u00a0")


class Answer(NamedTuple):
    blocks: list[dict]
    stop_reason: str


def prose(rng, size):
    return " ".join(rng.choices(WORDS, k=size // 5 + 1))


def code(rng, size):
    lines = "".join(rng.choices(CODE, k=size // 20 + 1))
    return f"\n```python\n{lines}\n```\n" if rng.random() < 0.7 else lines


def outage(rng, size):
    """An answer that has its own reasons to use the words of the request to go on."""
    return (
        f"{prose(rng, size // 2)} sorry, a network fault cut off the mill {prose(rng, size // 2)}"
    )


def chinese(rng, size):
    return "".join(rng.choices(CHINESE, k=size // 2 + 1))


def emoji(rng, size):
    return "".join(rng.choices(EMOJI, k=size // 4 + 1))


def loop(rng, size):
    unit = rng.choice(("ha", "0, ", "| - ", prose(rng, rng.randrange(70)) + " "))
    return unit * (size // len(unit) + 2)


def song(rng, size):
    refrain = prose(rng, rng.randrange(30, 90))
    return "".join(f"{prose(rng, 60)}\n{refrain}\n" for _ in range(size // 150 + 2))


STYLES = (prose, prose, prose, code, code, chinese, emoji, loop, song, outage)


def random_text(rng):
    styles = rng.choices(STYLES, k=rng.choice((1, 1, 2)))
    text = "".join(style(rng, rng.choice((3, 40, 120, 300))) for style in styles)
    return text if text.strip() else text + "x"


def text_block(text):
    return {"type": "text", "text": text}


def thinking_block(rng, signed_for):
    signature = f"{signed_for}-{rng.getrandbits(32)}"
    if rng.random() < 0.2:
        return {"type": "redacted_thinking", "data": signature}
    return {
        "type": "thinking",
        "thinking": rng.choice(("", prose(rng, 40))),
        "signature": signature,
    }


def call_block(rng, kind="tool_use", name=None):
    value = rng.choice(({}, {"n": 1200}, {"text": random_text(rng)[:60], "at": [1, {"b": None}]}))
    raw = json.dumps(value, ensure_ascii=rng.random() < 0.5) if value else rng.choice(("", "{}"))
    name = name or rng.choice(TOOLS)
    return {"type": kind, "id": f"call_{rng.getrandbits(32)}", "name": name, "input": raw}


def _passage(rng, thinks):
    kind = rng.choices(("text", "blank", "cited", "server", "thinking"), (6, 1, 1, 2, thinks))[0]
    if kind == "thinking":
        return [thinking_block(rng, "first")]
    if kind == "server":
        name = rng.choice(("web_search", "web_search", "code_execution"))
        call = call_block(rng, "server_tool_use", name)
        result = {"type": f"{name}_tool_result", "tool_use_id": call["id"], "content": []}
        return [call, *[text_block("Wait.")] * (rng.random() < 0.2), result]
    block = text_block(rng.choice(("", " ", "\n\n")) if kind == "blank" else random_text(rng))
    if kind == "cited":
        block["citations"] = [{"type": "char_location", "cited_text": str(rng.getrandbits(32))}]
    return [block]


def random_answer(rng, thinks):
    blocks = [thinking_block(rng, "first")] if thinks else []
    for _ in range(rng.choice((1, 1, 1, 2, 3, 4))):
        blocks += _passage(rng, thinks)
    calls = [call_block(rng) for _ in range(rng.choice((0, 0, 0, 1, 1, 2, 3)))]
    if not calls:
        whole = blocks[-1]["type"] != "text" or rng.random() < 0.9
        return Answer(blocks, "end_turn" if whole else "max_tokens")
    raw, luck = calls[-1]["input"], rng.random()
    if luck < 0.2:
        calls[-1]["input"] = rng.choice((raw, raw[: rng.randrange(len(raw) or 1)]))
        return Answer(blocks + calls, "max_tokens")
    if luck < 0.3:
        calls[-1]["input"] = '{"n": 12,}'
    return Answer(blocks + calls + [text_block("Saved.")] * (luck > 0.9), "tool_use")


def another_answer(rng, answer, thinks):
    """What a second try says instead: something new, or the same up to a point."""
    first, fresh = answer.blocks[0], random_answer(rng, thinks)
    if first.keys() != {"type", "text"} or rng.random() < 0.5:
        return fresh
    shared = text_block(first["text"][: rng.randint(0, len(first["text"]))])
    return Answer([shared, *fresh.blocks], fresh.stop_reason)


def spelled(blocks):
    """The blocks as one string, where a continuation may change nothing.

    It may split or join text blocks, and drop thinking; any other block stands as a mark.
    """
    return "".join(map(_spelling, blocks))


def _spelling(block):
    if block["type"] == "text":
        return block["text"]
    if "thinking" in block["type"]:
        return ""
    if block["type"] == "tool_use":  # a gateway may have lost its id
        return f"\0{block['name']}\0"
    return f"\0{block['type']}:{block.get('id') or block['tool_use_id']}\0"


def text_in(blocks):
    return "".join(block.get("text", "") for block in blocks)


def calls_in(blocks):
    return [block for block in blocks if block["type"] == "tool_use"]


def is_speech(block):
    return block["type"] == "text" or "thinking" in block["type"]


def citations_of(blocks):
    return [citation for block in blocks for citation in block.get("citations") or ()]


def split_at(blocks, position):
    """The blocks before and after a position, within text, of their spelling."""
    for index, block in enumerate(blocks):
        if block["type"] == "text" and position <= len(block["text"]):
            head, tail = block["text"][:position], block["text"][position:]
            before, after = blocks[:index], blocks[index + 1 :]
            return [*before, text_block(head)], [block | {"text": tail}, *after]
        position -= len(_spelling(block))
    raise ValueError("the position is not within text")


def beginning(blocks, length):
    """The blocks that make up the first `length` characters of their spelling."""
    taken = []
    for block in blocks:
        if length <= 0:
            break
        taken.append(block | {"text": block["text"][:length]} if "text" in block else block)
        length -= len(_spelling(block))
    return taken
