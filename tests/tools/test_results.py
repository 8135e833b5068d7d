"""What the model gets for whatever a tool returns. The fake server refuses what the API would."""

import base64
import json
import re

import pytest
from support.images import FORMATS, image_block, lossy_webp, png

import rillet


@pytest.fixture
def sent(result_of):
    return lambda value, **options: result_of(rillet.Tool(lambda: value, name="get", **options), {})


def words(result):
    content = result["content"]
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


IMAGE = image_block(png(4, 4), "image/png")
DOCUMENT = {"type": "document", "source": {"type": "url", "url": "u"}, "title": "T"}
FOUND = {
    "type": "search_result",
    "source": "wiki",
    "title": "T",
    "content": [{"type": "text", "text": "a"}],
}


@pytest.mark.parametrize(
    ("returned", "content"),
    [
        (None, ""),
        ({"type": "text", "size": 3}, '{"type":"text","size":3}'),
        (["a", "b"], '["a","b"]'),
        ([], "[]"),
        ({"minutes": {1}}, '{"minutes":[1]}'),
        (IMAGE, [IMAGE]),
        (["Look:", " ", IMAGE], [{"type": "text", "text": "Look:"}, IMAGE]),
        ([{"n": 1}, IMAGE], [{"type": "text", "text": '{"n":1}'}, IMAGE]),
        ([DOCUMENT, IMAGE], [DOCUMENT, IMAGE]),
        ([FOUND, " ", FOUND], [FOUND, FOUND]),
        ("é".encode(), "é"),
        (memoryview(png(4, 4)), [IMAGE]),
        ([b"Look:", bytearray(png(4, 4))], [{"type": "text", "text": "Look:"}, IMAGE]),
        (b"%PDF-1.7", [image_block(b"%PDF-1.7", "application/pdf") | {"type": "document"}]),
    ],
)
def test_what_a_tool_may_return(result_of, returned, content):
    assert result_of(rillet.Tool(lambda: returned, name="get"), {})["content"] == content


@pytest.mark.parametrize(
    "data",
    [
        [{"type": "document", "source": "wiki"}],
        [{"type": "text", "text": ""}],
        [{"type": "text", "text": "a"}, {"type": "text", "text": ""}],
        [{"type": "text", "text": "a", "id": 7}],
        {"type": "text", "text": 3},
        {"type": "image", "source": {"type": "base64"}},
        {"type": "search_result", "content": "found"},
        {"type": ["text"]},
    ],
)
def test_data_that_only_looks_like_a_block_goes_back_whole_as_json(result_of, data):
    assert json.loads(result_of(rillet.Tool(lambda: data, name="get"), {})["content"]) == data


@pytest.mark.parametrize(
    "value", [b"\xff\xfa", b"a\0b", png(4, 4)[:30], png(9000, 1), {"file": b"abcd"}, [[b"abcd"]]]
)
def test_bytes_that_cannot_be_shown_are_an_error(sent, value):
    result = sent(value)
    assert result["is_error"]
    assert re.search("cannot be shown|bytes is not JSON", result["content"])


@pytest.mark.parametrize(("label", "make"), FORMATS.values(), ids=FORMATS)
def test_an_image_gets_its_true_label_and_may_have_8000_pixels_a_side(sent, label, make):
    for wrong in ("image/png", "image/jpg", "application/pdf"):
        data = make(8000, 3)
        assert sent(image_block(data, wrong))["content"] == [image_block(data, label)]
    for width, height in ((8001, 3), (3, 8001)):
        result = sent(["Here:", image_block(make(width, height), label), IMAGE])
        assert f"{width} by {height} pixels" in words(result)
        assert [block["type"] for block in result["content"]] == ["text", "text", "image"]


TEXT = IMAGE["source"]["data"]


@pytest.mark.parametrize(
    "data",
    [
        f"{TEXT[:20]}\n{TEXT[20:]}\n",
        TEXT.rstrip("="),
        f"data:image/png;base64,{TEXT}",
        base64.urlsafe_b64encode(png(4, 4)),
        png(4, 4),
    ],
)
def test_an_images_data_is_read_in_its_usual_spellings(sent, data):
    assert sent(IMAGE | {"source": IMAGE["source"] | {"data": data}})["content"] == [IMAGE]


@pytest.mark.parametrize(
    ("block", "told"),
    [
        (IMAGE | {"source": IMAGE["source"] | {"data": "not base64!"}}, "not valid base64"),
        (IMAGE | {"source": IMAGE["source"] | {"data": "é"}}, "not valid base64"),
        (image_block(b"II*\0", "image/tiff"), "4 bytes of image/tiff"),
        (image_block(png(4, 4)[:-12], "image/png"), "damaged"),
        (image_block(b"\xff\xd8\xff\xe0", "image/jpeg"), "damaged"),
        (image_block(png(4, 4) + bytes(4_000_000), "image/png"), "may have 3,932,160"),
        (image_block(b"<svg/>", "image/svg+xml"), "<svg/>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_the_api_would_refuse_becomes_text(sent, block, told):
    assert told in words(sent(block))
    document = {"type": "document", "source": {"type": "content", "content": [block]}}
    assert told in words(sent(document)["content"][0]["source"])


@pytest.mark.parametrize("other", ["Two hits.", {"hits": 2}, DOCUMENT, IMAGE])
def test_search_results_beside_anything_else_become_text(sent, other):
    first, _ = sent([FOUND, other])["content"]
    assert json.loads(first["text"]) == FOUND


def test_a_long_text_is_cut_and_the_model_is_told_how_much_is_missing(sent):
    assert sent("a" * 300_000)["content"] == "a" * 300_000
    note = "\n\n[The result is too large. Left out: the last {} bytes of its text.]"
    assert sent("a" * 2_000_000)["content"] == "a" * 300_000 + note.format("1,700,000")
    assert sent("é" * 10, max_result_bytes=5)["content"] == "éé" + note.format(16)
    assert sent("a" * 2_000_000, max_result_bytes=2_000_000)["content"] == "a" * 2_000_000


LONG = "word " * 10_000


@pytest.mark.parametrize(
    "value",
    [
        {"rows": [LONG]},
        LONG.encode(),
        [{"type": "text", "text": LONG}],
        [{"type": "text", "text": "a"}] * 5000,
        [FOUND] * 500,
        [FOUND | {"content": [{"type": "text", "text": LONG}]}],
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": LONG}},
        [LONG, IMAGE, LONG],
    ],
    ids=range(8),
)
def test_the_cap_holds_for_every_kind_of_result(sent, value):
    result = sent(value, max_result_bytes=1000)
    assert "Left out: the last" in words(result)
    assert 900 < len(json.dumps(result["content"])) < 2000


def test_the_cap_holds_for_an_error(result_of):
    @rillet.tool(max_result_bytes=1000)
    def fail():
        raise ValueError(LONG)

    result = result_of(fail, {})
    assert (result["is_error"], len(words(result)) < 1100) == (True, True)
    assert "Left out: the last 49,012 bytes" in words(result)


def test_images_and_pdfs_have_room_of_their_own(sent):
    large, pdf = png(4, 4) + bytes(1_500_000), b"%PDF-" + bytes(5_000_000)
    for value, kept, lost in (([large] * 3, 2, 1), ([png(4, 4)] * 150, 100, 50), (pdf, 0, 1)):
        *files, note = sent(value)["content"]
        assert (len(files), f"Left out: {lost} of its images" in note["text"]) == (kept, True)
    assert sent(pdf, max_result_bytes=8_000_000)["content"][0]["type"] == "document"


def test_the_scaling_hint_of_a_webp_is_no_part_of_its_size(sent):
    (block,) = sent(lossy_webp(100 | 0x4000, 50 | 0x8000))["content"]
    assert block["type"] == "image"
