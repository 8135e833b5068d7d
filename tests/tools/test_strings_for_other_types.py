"""Pydantic would turn a string into a number, a boolean or a moment in 1970."""

import json
from collections import deque
from datetime import date, datetime
from enum import IntEnum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, WrapValidator, create_model, model_validator
from support.wire import ASK

import rillet
from rillet.testing import Reply

REFUSED = object()
COMPACT = BeforeValidator(lambda text: datetime.strptime(text, "%Y%m%d"))


class Level(IntEnum):
    LOW = 1


class Wait(BaseModel):
    kind: Literal["wait"]
    seconds: int


class Stop(BaseModel):
    kind: Literal["stop"]


class Parcel(BaseModel):
    kilos: int
    due: date | None = None

    @model_validator(mode="before")
    @classmethod
    def without_unit(cls, given):
        return given | {"kilos": str(given["kilos"]).removesuffix(" kg")}


@pytest.mark.parametrize(
    ("kind", "written", "expected"),
    [
        (int, "5", REFUSED),
        (int | None, " 1_0", REFUSED),
        (float, "nan", REFUSED),
        (bool, "Yes", REFUSED),
        (Level, "1", REFUSED),
        (list[int], ["5"], REFUSED),
        (deque[int], ["5"], REFUSED),
        (int | Literal["auto"], "5", REFUSED),
        (Stop | Wait, {"kind": "wait", "seconds": "5"}, REFUSED),
        (Stop | Wait, {"kind": "wait", "seconds": True}, REFUSED),
        (datetime, "20240101", REFUSED),
        (datetime | str, "20240101", REFUSED),
        (date, "86400", REFUSED),
        (Parcel, {"kilos": "5"}, REFUSED),
        (int | str, "5", "5"),
        (date | str, "2024", "2024"),
        (str | datetime, "20240101", "20240101"),
        (datetime, "2024-01-01T09:30:00", datetime(2024, 1, 1, 9, 30)),
        (Annotated[datetime, COMPACT], "20240101", datetime(2024, 1, 1)),
        (Annotated[datetime, COMPACT] | None, "20240101", datetime(2024, 1, 1)),
        (Annotated[int, WrapValidator(lambda text, then: then(int(text, 16)))], "10", 16),
        (Annotated[list[int], BeforeValidator(lambda texts: [*map(len, texts)])], ["10"], [2]),
        (Parcel, {"kilos": "5 kg", "due": "2024-01-01"}, Parcel(kilos=5, due=date(2024, 1, 1))),
    ],
)
def test_only_the_users_validator_converts_a_string(server, result_of, kind, written, expected):
    model, got = create_model("Job", value=(kind, ...)), []

    @rillet.tool
    def take(job: model):
        got.append(job.value)

    result = result_of(take, {"job": {"value": written}})
    assert got == ([] if expected is REFUSED else [expected])
    assert expected is not REFUSED or "$.job.value" in result["content"]

    server.add(Reply(json.dumps({"value": written})))
    try:
        parsed = server.client().messages.parse(**ASK, output_format=model).parsed_output.value
    except rillet.OutputError:
        parsed = REFUSED
    assert parsed == expected
    assert "x-has" not in repr(server.requests)
