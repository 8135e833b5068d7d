import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.wire import ASK, of_type

import rillet
from rillet.testing import Reply, ToolCall

TEXT = st.text(st.sampled_from('ab {}[]",:\\/\n\té中😀'), max_size=8)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
VALUES = st.recursive(
    SCALARS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
DOCUMENTS = st.builds(
    json.dumps,
    st.dictionaries(TEXT, VALUES, max_size=4),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 1]),
)


def is_beginning_of(part, whole):
    """Only the last member of each container may be unfinished, and only a string may be short."""
    if type(part) is not type(whole):
        return False
    if isinstance(part, dict):
        keys_agree = list(part) == list(whole)[: len(part)]
        return keys_agree and is_beginning_of(list(part.values()), list(whole.values()))
    if isinstance(part, list) and part:
        *done, last = part
        settled = len(part) <= len(whole) and done == whole[: len(done)]
        return settled and is_beginning_of(last, whole[len(done)])
    return whole[: len(part)] == part if isinstance(part, str | list) else part == whole


def apply(root, change):
    *way, key = ("value", *change.path)
    for step in way:
        root = root[step]
    if change.op == "append":
        root[key] += change.value
    elif isinstance(root, list):
        root.insert(key, change.value)
    else:
        root[key] = change.value


@pytest.mark.slow
@settings(max_examples=200)
@given(DOCUMENTS)
def test_an_object_cut_at_every_position(document):
    whole, preview, folded = json.loads(document), rillet.InputPreview(), {}
    for length, character in enumerate(document, 1):
        for change in preview.feed(character):
            apply(folded, change)
        assert folded["value"] == preview.value
        assert is_beginning_of(preview.value, whole)
        parsed = rillet.parse_tool_input(list(document[:length]))
        if length < len(document):
            assert (parsed.status, parsed.input) == ("truncated", None)
            assert parsed.repaired_input == preview.value
    assert (parsed.status, parsed.input, preview.value) == ("complete", whole, whole)


@given(st.text(st.sampled_from('{}[]":,\\u01e-.ntrue ')))
def test_no_text_makes_it_raise(text):
    parsed = rillet.parse_tool_input(["{", text])
    assert (parsed.status == "complete") == (parsed.input is not None) == (parsed.reason is None)


@pytest.mark.parametrize(
    ("cut", "repaired"),
    [
        ('{"a": [{"b": "x]}', {"a": [{"b": "x]}"}]}),
        ('{"a": "x\\', {"a": "x"}),
        ('{"a": "x\\u00', {"a": "x"}),
        ('{"a": "x\\ud83d', {"a": "x"}),
        ('{"a": [1, 25', {"a": [1]}),
        ('{"a": 1, "b": tr', {"a": 1}),
        ('{"a": 1, "b', {"a": 1}),
        ('{"a": 1, "b":', {"a": 1}),
    ],
)
def test_repair_never_invents(cut, repaired):
    assert rillet.parse_tool_input([cut]).repaired_input == repaired


@pytest.mark.parametrize(
    "text",
    ['{"a": 1,}', "{'a': 1}", "[1]", '{"a": NaN}', "{}{}", '{"a": "\n"}', '{"a":' * 201 + "1"],
)
def test_invalid_input_has_a_reason_and_an_excerpt(text):
    parsed = rillet.parse_tool_input([text])
    assert (parsed.status, parsed.input, parsed.repaired_input) == ("invalid", None, None)
    assert parsed.reason
    assert parsed.excerpt == text[:200]


@pytest.mark.parametrize(
    ("depth", "status"), [(200, "complete"), (201, "invalid"), (10**5, "invalid")]
)
def test_the_limit_on_depth(depth, status):
    assert rillet.parse_tool_input(['{"a":' * depth, "1", "}" * depth]).status == status


def test_a_stream_previews_a_file_while_it_is_written(server, connect):
    server.add(Reply(ToolCall("Write", '{"text": "one two"}'), delta_size=13))
    with connect().messages.stream(**ASK) as stream:
        first, second = of_type(stream, "input_json")
    assert first.changes == [("set", (), {}), ("set", ("text",), ""), ("append", ("text",), "one")]
    assert second.changes == [("append", ("text",), " two")]
    assert (first.snapshot, second.snapshot) == ({"text": "one"}, {"text": "one two"})


def test_no_preview_is_made_unless_it_is_read(server, monkeypatch):
    monkeypatch.delattr(rillet.InputPreview, "feed")
    server.add(Reply(ToolCall("Write", {"text": "one two"})))
    with server.client().messages.stream(**ASK) as stream:
        assert list(stream)[-1].message.tool_calls[0].input == {"text": "one two"}
