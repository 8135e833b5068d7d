"""What requests cost, and a run's budget. The prices per million tokens are Anthropic's."""

import sys
from decimal import Decimal

import pytest
from support.wire import ASK, START, STOP, STORY, sse, start, stop, text

import rillet
from rillet.testing import Cut, Raw, Reply, Status, ToolCall

SONNET, HAIKU = "claude-sonnet-4-6", "claude-haiku-4-5"  # $3 and $15; $1 and $5
REQUEST = ASK | {"model": SONNET}
MILLION = 1_000_000


def used(input=0, output=0, **more):
    return {"input_tokens": input, "output_tokens": output, **more}


def look():
    return "rain"


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        (used(1000, 100), "0.0045"),
        (used(1, 100, cache_read_input_tokens=100_000), "0.031503"),
        (used(1, 100, cache_creation_input_tokens=100_000), "0.376503"),
        (
            used(
                1,
                100,
                cache_creation_input_tokens=100_000,
                cache_creation={"ephemeral_1h_input_tokens": 100_000},
            ),
            "0.601503",
        ),
        (used(1000, 100, server_tool_use={"web_search_requests": 2}), "0.0245"),
        (used(1000, 100, cache_read_input_tokens="many", cache_creation=-3), "0.0045"),
        (used(1000, 100, iterations=[{"type": "compaction", **used(1000, 100)}]), "0.009"),
        (
            used(
                1000,
                100,
                iterations=[
                    {"type": "message", **used(1000, 100)},
                    {"type": "advisor_message", "model": HAIKU, **used(1000, 100)},
                ],
            ),
            "0.006",
        ),
        (
            used(
                1000,
                100,
                iterations=[{"type": "fallback_message", "model": HAIKU, **used(1000, 100)}],
            ),
            "0.0015",
        ),
    ],
)
def test_each_kind_of_token_has_its_price(server, usage, dollars):
    server.add(Reply("Hi", usage=usage))
    message = server.client().messages.create(**REQUEST)
    assert message.cost == Decimal(dollars)
    assert rillet.Message.from_dict(message.to_dict()).cost == message.cost


def test_each_request_is_priced_under_its_own_model(server):
    server.add(Status(529), Status(529), Reply("Hi", usage=used(1000, 100)))
    message = server.client(failover=[rillet.Route(model=HAIKU)]).messages.create(**REQUEST)
    assert [attempt.cost for attempt in message.attempts] == [0, 0, Decimal("0.0015")]


def test_a_platform_has_its_own_prices(server):
    server.add(Reply("Hi", usage=used(1000, 100)))
    attempt = server.client().messages.create(**REQUEST).attempts[0].to_dict()
    regional = attempt | {"provider": "aws.bedrock", "model": f"us.anthropic.{SONNET}"}
    assert rillet.Attempt.from_dict(regional).cost == Decimal("0.00495")


def test_a_cut_request_is_estimated_from_what_arrived(server):
    long = " ".join(f"word{number}" for number in range(1000))
    server.add(Cut(after="word499 "), Reply(long, delta_size=1, usage=used(1000, 100)))
    cut, _ = server.client().messages.stream(**REQUEST).get_final_message().attempts
    assert cut.usage.output_tokens == 1
    assert cut.cost * MILLION == 1000 * 3 + long.index("word500") // 4 * 15


def test_counts_that_a_gateway_leaves_out_are_estimated(server):
    bare = START | {"message": START["message"] | {"usage": {}}}
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    server.add(Raw(sse(bare, start(0), text(0, STORY), stop(0), ending, STOP)))
    image = {"type": "base64", "media_type": "application/pdf", "data": "A" * MILLION}
    question = {"role": "user", "content": [{"type": "document", "source": image}]}
    stream = server.client().messages.stream(**REQUEST | {"messages": [question]})
    (attempt,) = stream.get_final_message().attempts
    assert attempt.estimate["output_tokens"] == len(STORY) // 4
    assert 1600 < attempt.estimate["input_tokens"] < 1700


def test_an_unknown_price_is_none(server):
    server.add(Reply("Hi"))
    assert server.client().messages.create(**ASK).cost is None


def test_a_run_costs_what_its_turns_do(server):
    server.add(Reply(ToolCall("look"), usage=used(1000, 100)), Reply("Hi", usage=used(2000, 10)))
    run = server.client().messages.run_tools(**REQUEST, tools=[look])
    assert run.cost == 0
    first, second = run.turns()
    assert run.cost == first.cost + second.cost == Decimal("0.01065")
    assert first.usage + second.usage == sum([first.usage, second.usage]) == run.total_usage


def test_sums_of_usage_can_be_added_up(server):
    usage = used(10, 1, iterations=[{"type": "compaction", **used(100, 5)}])
    server.add(Cut(), Reply(STORY, usage=usage), Reply(STORY, usage=usage))
    cut, whole = (server.client().messages.stream(**ASK).get_final_message() for _ in range(2))
    twice = whole.total_usage + whole.total_usage
    assert (twice.input_tokens, twice.output_tokens, twice.incomplete) == (220, 12, False)
    assert (whole.total_usage + cut.total_usage).incomplete
    with pytest.raises(TypeError):
        whole.usage + 1


CALL = Reply(ToolCall("look"), usage=used(100_000, 1))  # 30 cents


def test_a_run_that_has_reached_its_budget_can_go_on(server, connect):
    server.add(CALL, CALL, Reply("Done"))
    run = connect().messages.run_tools(**REQUEST, tools=[look], max_cost=0.5)
    with pytest.raises(rillet.BudgetError, match=r"\$0\.6000.*\$0\.5\b") as raised:
        run.until_done()
    assert (len(server.requests), raised.value.remedy) == (2, "raise_max_cost")
    again = REQUEST | {"messages": run.messages, "tools": [look], "max_cost": Decimal(1)}
    assert connect().messages.run_tools(**again).get_final_text() == "Done"


@pytest.mark.parametrize("fault", [[Cut(after="hills")], []], ids=["cut", "max_tokens"])
def test_the_budget_stops_an_answer_from_going_on(server, fault):
    server.add(*fault, Reply(STORY, stop_reason="max_tokens", usage=used(100_000, 5)))
    run, events = (
        server.client().messages.run_tools(**REQUEST, max_cost=0.1, max_answer_tokens=999),
        [],
    )
    with pytest.raises(rillet.BudgetError) as raised:
        events.extend(run.events())
    assert len(server.requests) == 1 and "retry" not in [event.type for event in events]
    assert raised.value.partial.text.startswith("The river left the hills")


def test_a_summary_counts_toward_the_budget(server):
    server.add(CALL, CALL, Reply("A summary", usage=used(100_000, 1)))
    run = server.client().messages.run_tools(**REQUEST, tools=[look], compact_at=1000, max_cost=0.7)
    with pytest.raises(rillet.BudgetError):
        run.until_done()
    assert run.cost == Decimal("0.900045") and "A summary" in str(run.messages)


def test_what_earlier_owners_spent_counts(server, tmp_path):
    server.add(CALL, CALL, CALL, Reply("Done"))
    first, second = (server.client(journal=rillet.Journal(tmp_path / "db")) for _ in range(2))
    with first.messages.run_tools(**REQUEST, tools=[look], max_cost=0.5, run_id="a") as run:
        next(run.turns())
    for _ in range(2):
        with pytest.raises(rillet.BudgetError):
            second.runs.resume("a", tools=[look]).until_done()
    assert second.runs.get("a").cost == Decimal("0.60003") and len(server.requests) == 2
    assert second.runs.resume("a", tools=[look], max_cost=1).get_final_text() == "Done"


@pytest.mark.parametrize(
    ("fields", "options"),
    [({"model": "m"}, {}), ({}, {"failover": [rillet.Route(model="m")]})],
)
def test_a_budget_needs_every_price(server, fields, options):
    with pytest.raises(rillet.UsageError, match="price of 'm'"):
        server.client(**options).messages.run_tools(**REQUEST | fields, max_cost=1)


def test_without_the_extra_a_budget_says_how_to_install_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    server.add(Reply("Hi"))
    assert server.client().messages.create(**REQUEST).cost is None
    with pytest.raises(rillet.UsageError, match=r"pip install.*rillet\[cost\]"):
        server.client().messages.run_tools(**REQUEST, max_cost=1)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "much", True])
def test_a_budget_that_is_no_amount_is_refused(server, value):
    with pytest.raises(rillet.UsageError, match="max_cost"):
        server.client().messages.run_tools(**REQUEST, max_cost=value)


def test_a_limit_given_to_resume_holds_for_the_next(server, tmp_path):
    server.add(CALL, CALL, CALL, Reply("Done"))
    client = server.client(journal=rillet.Journal(tmp_path / "db"))
    with client.messages.run_tools(**REQUEST, tools=[look], run_id="a") as run:
        next(run.turns())
    for limit in ({"max_cost": Decimal("0.5")}, {}, {}):
        with pytest.raises(rillet.BudgetError):
            client.runs.resume("a", tools=[look], **limit).until_done()
    assert len(server.requests) == 2
    assert client.runs.resume("a", tools=[look], max_cost=None).get_final_text() == "Done"


def test_a_limit_holds_for_the_same_call_until_that_gives_another(server, tmp_path):
    server.add(CALL, CALL, CALL, Reply("Done"))
    client = server.client(journal=rillet.Journal(tmp_path / "db"))
    call = REQUEST | {"tools": [look], "run_id": "a"}
    for limit, requests in (({"max_cost": 0.1}, 1), ({}, 1), ({"max_cost": 0.5}, 2), ({}, 2)):
        with pytest.raises(rillet.BudgetError):
            client.messages.run_tools(**call, **limit).until_done()
        assert len(server.requests) == requests
    assert client.messages.run_tools(**call, max_cost=None).get_final_text() == "Done"


def test_a_limit_holds_that_was_given_while_the_run_waited(server, tmp_path):
    server.add(CALL, CALL)
    client = server.client(journal=rillet.Journal(tmp_path / "db"))
    tools = [rillet.Tool(look, requires_approval=True)]
    call = REQUEST | {"tools": tools, "run_id": "a"}
    for limit in (1, Decimal("0.1")):
        with pytest.raises(rillet.ApprovalPending) as waiting:
            client.messages.run_tools(**call, max_cost=limit).until_done()
    other = [{"role": "user", "content": "Another run"}]
    with pytest.raises(rillet.UsageError, match="other messages"):
        client.messages.run_tools(**call | {"messages": other}, max_cost=None).until_done()
    client.runs.approve("a", waiting.value.calls[0].id, True)
    with pytest.raises(rillet.BudgetError):
        client.runs.resume("a", tools=tools).until_done()
    assert len(server.requests) == 1


def test_a_limit_holds_whose_caller_left_during_the_replay(server, tmp_path):
    server.add(CALL, CALL)
    client = server.client(journal=rillet.Journal(tmp_path / "db"))
    with client.messages.run_tools(**REQUEST, tools=[look], run_id="a") as run:
        next(run.turns())
    with client.runs.resume("a", tools=[look], max_cost=0.1) as run:
        next(run.events())
    with pytest.raises(rillet.BudgetError):
        client.runs.resume("a", tools=[look]).until_done()
    assert len(server.requests) == 1
