import re
from bisect import bisect_right
from itertools import accumulate, pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.fake_time import Answer, FakeTime
from support.wire import ASK, EVERYTHING, sse

import rillet
from rillet._wire.sse import SSEDecoder
from rillet.testing import Raw

BOM = "\ufeff".encode()
BODY = sse(*EVERYTHING)
SPELLINGS = {
    "lf": BODY,
    "crlf": BODY.replace(b"\n", b"\r\n"),
    "cr": BODY.replace(b"\n", b"\r"),
    "bom and comments": BOM + BODY.replace(b"\n\n", b"\n: hello\nid: 1\n\n:\n\n"),
    "no names or spaces": re.sub(rb"event: .*\n", b"", BODY).replace(b"data: ", b"data:"),
    "data in lines": BODY.replace(b', "index"', b',\ndata: "index"'),
    "escaped": sse(*EVERYTHING, ensure_ascii=True),
}


def split(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[begin:end] for begin, end in pairwise(edges) if begin < end]


def events_of(chunks):
    shell = FakeTime(Answer(chunks))
    shell.run()
    return [event.to_dict() for event in shell.events]


EXPECTED = events_of([BODY])


def frames_by_the_standard(data):
    name, values = b"", []
    for line in re.split(rb"\r\n|\r|\n", data.removeprefix(BOM))[:-1]:
        field, _, value = line.partition(b":")
        if not line:
            if values:
                yield name, b"\n".join(values)
            name, values = b"", []
        elif field == b"event":
            name = value.removeprefix(b" ")
        elif field == b"data":
            values.append(value.removeprefix(b" "))


TOKENS = [b"data", b"data: ", b"event: ", b"Data", b":", b" ", b"\n", b"\n\n", b"\r", b"\r\n", BOM]
POINTS = st.lists(st.integers(0, 5000), max_size=40)


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*TOKENS, "é\u2028\x0b".encode()]), max_size=40), POINTS)
def test_the_decoder_follows_the_standard_in_any_split(tokens, points):
    data, decoder = b"".join(tokens), SSEDecoder()
    frames = [frame for chunk in split(data, points) for frame in decoder.feed(chunk)]
    assert frames == list(frames_by_the_standard(data))


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_byte_by_byte_gives_the_same_events(body):
    assert events_of(split(body, range(len(body)))) == EXPECTED


@pytest.mark.slow
def test_a_split_at_each_byte_gives_the_same_events():
    assert all(events_of(split(BODY, [at])) == EXPECTED for at in range(len(BODY)))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(SPELLINGS)), POINTS)
def test_any_split_gives_the_same_events_in_every_shell(server, connect, spelling, points):
    server.add(Raw(split(SPELLINGS[spelling], points)))
    with connect() as client, client.messages.stream(**ASK) as stream:
        assert [event.to_dict() for event in stream.events()] == EXPECTED


def test_a_cut_at_each_byte_is_an_error_until_the_stop_reason_has_come():
    ends = list(accumulate(len(sse(event)) for event in EVERYTHING))
    whole_from = ends[-2]
    for at in range(len(BODY)):
        shell = FakeTime(Answer([BODY[:at]]), max_retries=0)
        if at >= whole_from:
            assert shell.run().stop_reason == "tool_use"
            continue
        error = shell.error()
        assert isinstance(error, rillet.APIConnectionError)
        arrived = EVERYTHING[: bisect_right(ends, at)]
        said = "".join(event.get("delta", {}).get("text", "") for event in arrived)
        assert (error.partial and error.partial.text) == (said if arrived else None)
