"""The list of sources under an answer."""

from typing import Any

import rillet

from .sanitize import one_line

_LONGEST_QUOTE = 100


def source_lines(message: rillet.Message) -> list[str]:
    """Each source once, in the order in which the answer first cites it."""
    sources = dict.fromkeys(
        _describe(citation)
        for block in message.to_dict()["content"]
        if isinstance(block.get("citations"), list)
        for citation in block["citations"]
        if isinstance(citation, dict)
    )
    lines = [f"[{number}] {source}" for number, source in enumerate(sources, 1)]
    return ["Sources:", *lines] if lines else []


def _describe(citation: dict[str, Any]) -> str:
    title = citation.get("title") or citation.get("document_title")
    if address := citation.get("url") or citation.get("source"):
        return one_line(f"{title} - {address}" if title else address)
    if not title:
        index = citation.get("document_index")
        title = f"Document {index + 1}" if isinstance(index, int) else "Untitled"
    first, end = citation.get("start_page_number"), citation.get("end_page_number")
    if isinstance(first, int):
        last = end - 1 if isinstance(end, int) else first  # the end is exclusive
        title = f"{title}, pages {first}-{last}" if last > first else f"{title}, page {first}"
    quote = one_line(citation.get("cited_text") or "", _LONGEST_QUOTE)
    return one_line(f'{title}: "{quote}"' if quote else title)
