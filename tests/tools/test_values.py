"""A value crosses between the model and Python unchanged, or is refused."""

import dataclasses
import datetime
import enum
import json
import math
import uuid
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import jsonschema
import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, Field, SecretStr, create_model
from support.wire import ASK
from typing_extensions import TypedDict

import rillet
from rillet.testing import Reply

REFUSED = "refused"


def taking(kind, got, **options):
    def take(value: kind):
        got.append(value)

    return rillet.Tool(take, **options)


@pytest.fixture
def as_input(result_of):
    def read(kind, text, **options):
        got = []
        result = result_of(taking(kind, got, **options), f'{{"value": {text}}}')
        assert bool(got) != ("is_error" in result)
        return got[0] if got else REFUSED

    return read


@pytest.fixture
def as_output(server):
    def read(kind, text):
        server.add(Reply(text, delta_size=1000))
        try:
            return server.client().messages.parse(**ASK, output_format=kind).parsed_output
        except rillet.OutputError:
            return REFUSED

    return read


@pytest.fixture
def as_result(result_of):
    def write(value):
        result = result_of(rillet.Tool(lambda: value, name="get"), {})
        return REFUSED if "is_error" in result else result["content"]

    return write


@pytest.fixture(params=["input", "output"])
def read(request):
    return request.getfixturevalue(f"as_{request.param}")


def model(**fields):
    return create_model("Item", **{name: (kind, ...) for name, kind in fields.items()})


def dataclass(**fields):
    return dataclasses.make_dataclass("Item", fields.items())


def struct(**fields):
    return msgspec.defstruct("Item", fields.items())


def typed_dict(**fields):
    return TypedDict("Item", fields)


def aliased(make):
    return lambda **fields: make(
        **{name: Annotated[kind, Field(alias=f"{name}Alias")] for name, kind in fields.items()}
    )


BIG = 2**70 + 1
NUMBERS = [
    (Decimal, "2.000000000000000007", Decimal("2.000000000000000007")),
    (Decimal, '"2.000000000000000007"', Decimal("2.000000000000000007")),
    (list[Decimal | None], f"[19.90, null, {BIG}]", [Decimal("19.90"), None, Decimal(BIG)]),
    (int, str(BIG), BIG),
    (int, f"{BIG}.0", BIG),
    (int | None, "1e23", 10**23),
    (tuple[int, float], "[3.0, 3.0]", (3, 3.0)),
    (int | float, "3.0", 3.0),
    (Literal[1, 2], "2.0", 2),
    (float, "0.1", 0.1),
    (float, "1e23", 1e23),
    (float, "3.14159265358979323846", math.pi),
    (int, "3.5", REFUSED),
    (int, "3.0000000000000000001", REFUSED),
    (int | None, "true", REFUSED),
    (bool, "1", REFUSED),
    (Literal[1], "true", REFUSED),
    (datetime.datetime, "2024", REFUSED),
    (float, str(2**53 + 1), REFUSED),
    (float, "1e999", REFUSED),
    (float, "1e-999", REFUSED),
    (float | None, "NaN", REFUSED),
    (float, "-Infinity", REFUSED),
    (int, '1, "x": 2', REFUSED),
]


@pytest.mark.parametrize("make", [model, dataclass])
def test_numbers(read, make):
    for kind, text, expected in NUMBERS:
        value = read(make(x=kind), f'{{"x": {text}}}')
        assert repr(getattr(value, "x", value)) == repr(expected), text


def test_a_tool_with_its_own_schema_gets_whole_numbers_whole(result_of):
    fields = {"a": {"type": "integer"}, "b": {"type": "number"}, "c": {"type": "number"}}
    tool = rillet.Tool(lambda **given: repr(given), name="t", input_schema={"properties": fields})
    result = result_of(tool, f'{{"a": 3.0, "b": 3.0, "c": {BIG}.0, "d": 1}}')
    assert result["content"] == repr({"a": 3, "b": 3.0, "c": BIG, "d": 1})


def test_a_default_that_json_lacks_does_not_end_the_run(result_of, as_output):
    @rillet.tool
    def search(within: float = math.inf):
        return within

    assert result_of(search, {})["content"] == "Infinity"
    assert as_output(create_model("Item", x=(float, math.inf)), "{}").x == math.inf


class Loose(BaseModel):
    number: float | None = None
    anything: Any = None


def test_a_result_keeps_what_json_would_lose_or_is_refused(as_result):
    value = Loose(number=math.nan, anything={"a": [math.inf], 1: BIG})
    assert as_result(value) == f'{{"number":NaN,"anything":{{"a":[Infinity],"1":{BIG}}}}}'
    assert as_result([-math.inf, Decimal("1.10"), {None: 1}]) == '[-Infinity,"1.10",{"null":1}]'
    twins = {1: "a", "1": "b"}
    for value in (twins, Loose(anything=twins), dataclass(x=dict)(twins), {(1, 2): "a"}):
        assert as_result(value) == REFUSED


def test_a_secret_is_not_sent_and_its_mask_is_not_taken_for_it(as_result, read):
    login = model(password=SecretStr | None)
    shown = as_result(login(password="hunter2"))
    assert ("hunter2" in shown, read(login, shown)) == (False, REFUSED)
    assert read(login, '{"password": "new"}').password.get_secret_value() == "new"


@pytest.mark.parametrize(
    ("options", "comes_back"),
    [
        ({"alias": "isPrivate"}, True),
        ({"alias": "@private"}, True),
        ({"validation_alias": AliasPath("flags", 0)}, True),
        ({"validation_alias": AliasChoices("private", "isPrivate")}, True),
        ({"validation_alias": "isPrivate"}, False),
        ({"serialization_alias": "isPrivate"}, False),
    ],
    ids=str,
)
def test_no_alias_lets_a_field_fall_back_to_its_default(as_result, read, options, comes_back):
    plain = dataclasses.make_dataclass("Note", [("private", bool, Field(False, **options))])
    in_model = create_model("Note", private=(bool, Field(False, **options)))
    notes = [plain(True), in_model.model_construct(private=True)]
    for note in notes:
        back = read(list[type(note) | None], as_result([note]))
        assert back == ([note] if comes_back else REFUSED)


def test_a_field_under_the_wrong_name_is_refused_and_a_spare_one_is_not(read):
    class Note(msgspec.Struct, rename="camel"):
        is_private: bool = False

    assert read(Note, '{"is_private": true}') == REFUSED
    assert read(Note, '{"isPrivate": true, "why": "asked"}') == Note(True)


class Show(BaseModel):
    kind: Literal["show", "any"]
    name: Literal["PATH", "HOME"]


class Delete(BaseModel):
    kind: Literal["delete", "any"]
    name: str
    times: int = 1


CASES = [
    ('{"kind": "Delete", "name": "home"}', Delete(kind="delete", name="home")),
    ('{"kind": "SHOW", "name": "home"}', Show(kind="show", name="HOME")),
    ('{"kind": "any", "name": "home"}', Delete(kind="any", name="home")),
    ('{"kind": "ANY", "name": "home"}', REFUSED),
    ('{"kind": "delete", "name": "home", "times": "2"}', REFUSED),
]


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_an_enums_case_is_corrected_only_where_one_reading_is_possible(
    as_input, as_output, text, expected
):
    assert as_output(Show | Delete, text) == expected
    assert as_input(Show | Delete, text, strict=True) == expected


def test_where_case_is_left_alone(as_input):
    assert as_input(Literal["a"], '"A"') == REFUSED
    assert as_input(Literal["ab", "AB"], '"Ab"', strict=True) == REFUSED
    assert as_input(Annotated[Literal["a"] | str, Field()], '"A"', strict=True) == "A"


def test_approve_sees_the_case_that_the_tool_will_get(result_of):
    schema = {"type": "object", "properties": {"to": {"enum": ["test", "prod"]}}}
    tool = rillet.Tool(lambda to: to, name="deploy", input_schema=schema, strict=True)
    options = {"approve": lambda call: call.input["to"] != "prod"}
    assert result_of(tool, {"to": "Test"}, **options)["content"] == "test"
    assert "refused" in result_of(tool, {"to": "Prod"}, **options)["content"]


class Sum(BaseModel):
    op: Literal["+"]
    of: "Annotated[Sum | Product, Field(discriminator='op')] | None"


class Product(Sum):
    op: Literal["*"]


def test_a_deep_union_is_not_read_once_for_each_path_through_it(as_input):
    Sum.model_rebuild()
    assert as_input(Sum, '{"op": "+", "of": ' * 60 + "null" + "}" * 60).op == "+"


Colour = enum.Enum("Item", {"RED": "red"})
Level = enum.IntEnum("Item", {"LOW": 1, "HIGH": 2})
LEAVES = [
    (int, st.integers() | st.just(BIG)),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (bool, st.booleans()),
    (str, st.text()),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (datetime.date, st.dates()),
    (datetime.datetime, st.datetimes(timezones=st.sampled_from([None, datetime.UTC]))),
    (datetime.timedelta, st.timedeltas(datetime.timedelta(-9999), datetime.timedelta(9999))),
    (uuid.UUID, st.uuids()),
    (PurePosixPath, st.just(PurePosixPath("a/b"))),
    (Colour, st.sampled_from(Colour)),
    (Level, st.sampled_from(Level)),
    (Literal["a", "A"], st.sampled_from("aA")),
    (set[int], st.sets(st.integers(), max_size=3)),
    (frozenset[str], st.frozensets(st.text(), max_size=3)),
]


def record(make, first, second):
    kind = make(a=first[0], b=second[0])
    fields = getattr(kind, "model_fields", None)
    names = [field.alias or name for name, field in fields.items()] if fields else "ab"
    pairs = st.tuples(first[1], second[1])
    return kind, pairs.map(lambda pair: kind(**dict(zip(names, pair, strict=True))))


def types(*makers, leaves=LEAVES):
    """Pairs of a type and a strategy for its values. Every class in them has the same name."""

    def around(inner):
        keys = st.sampled_from([(int, st.integers()), (str, st.text())])
        return st.one_of(
            st.builds(record, st.sampled_from(makers), inner, inner),
            inner.map(lambda t: (list[t[0]], st.lists(t[1], max_size=2))),
            inner.map(lambda t: (t[0] | None, st.none() | t[1])),
            st.builds(lambda a, b: (tuple[a[0], b[0]], st.tuples(a[1], b[1])), inner, inner),
            st.builds(
                lambda k, v: (dict[k[0], v[0]], st.dictionaries(k[1], v[1], max_size=2)),
                keys,
                inner,
            ),
        )

    inner = st.recursive(st.sampled_from(leaves), around, max_leaves=4)
    return st.builds(record, st.sampled_from(makers), inner, inner)


def pydantic_dataclass(**fields):
    return pydantic.dataclasses.dataclass(dataclass(**fields))


PLAIN = types(dataclass, struct, typed_dict)
PYDANTIC = types(model, aliased(model), aliased(dataclass), pydantic_dataclass, dataclass)
BINARY = types(dataclass, struct, leaves=[(bytes, st.binary())])
MODELS = types(model, aliased(model), leaves=[*LEAVES, (bytes, st.text().map(str.encode))])
ANY_TYPE = PLAIN | PYDANTIC | BINARY | MODELS | st.builds(record, st.just(struct), MODELS, PLAIN)


@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(first=ANY_TYPE, second=ANY_TYPE, data=st.data())
def test_a_result_fits_its_schema_and_comes_back_equal(
    result_of, as_result, as_output, first, second, data
):
    values, got = [data.draw(first[1]), data.draw(second[1])], []

    @rillet.tool
    def save(one: first[0], two: second[0]):
        got.extend([one, two])

    one, two = map(as_result, values)
    text = f'{{"one": {one}, "two": {two}}}'
    jsonschema.Draft202012Validator(save.to_param()["input_schema"]).validate(json.loads(text))
    assert (result_of(save, text)["content"], got) == ("", values)
    try:
        strict = rillet.Tool(save.function, strict=True).to_param()["input_schema"]
    except rillet.UsageError as error:
        assert "dict with any keys" in str(error)
    else:
        jsonschema.Draft202012Validator(strict).validate(json.loads(text))
        assert as_output(first[0], one) == values[0]


@pytest.mark.parametrize("first", [model, dataclass, struct, aliased(dataclass)])
@pytest.mark.parametrize("second", [model, dataclass, struct])
def test_classes_of_one_name_keep_their_own_schemas(first, second):
    @rillet.tool
    def assign(one: first(a=list[first(b=Colour)]), two: second(a=list[second(b=Level)])): ...

    schema = jsonschema.Draft202012Validator(assign.to_param()["input_schema"])
    a, b = ("a", "b") if first in (model, dataclass, struct) else ("aAlias", "bAlias")
    fits = [
        schema.is_valid({"one": {a: [{b: one}]}, "two": {"a": [{"b": two}]}})
        for one, two in (("red", 1), (1, 1), ("red", "red"))
    ]
    assert fits == [True, False, False]
