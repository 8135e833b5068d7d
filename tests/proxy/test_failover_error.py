"""The error that a client gets when every route has failed."""

from support.wire import ASK

import rillet
from rillet.testing import Status


def test_the_first_routes_refusal_comes_back_with_its_own_body(server, way):
    server.add(Status(402, "Top up."), Status(401, "Who?"))
    response = way.http(failover=[rillet.Route(model="other")]).post("/v1/messages", json=ASK)
    assert (response.status_code, response.json()["error"]["message"]) == (402, "Top up.")
