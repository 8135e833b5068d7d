"""`--failover`."""

import json

from rillet.testing import Reply, Status, Thinking


def test_the_other_model_answers_and_its_thinking_is_kept(run, server):
    server.add(Status(402), Reply(Thinking("Hm."), "From the spare."), Reply("From the first."))
    done = run("-m", "first", "--failover", "spare", "--conversation", "c.json", "Hello")
    assert (done.returncode, done.stdout) == (0, "From the spare.\n")
    assert "retry 1 with spare" in done.stderr
    assert "spare answered in place of first" in done.stderr

    assert run("--conversation", "c.json", "Go on").stdout == "From the first.\n"
    assert [request.body["model"] for request in server.requests] == ["first", "spare", "first"]
    history = json.dumps(server.requests[-1].body)
    assert ("From the spare." in history, "Hm." in history) == (True, True)


def test_an_empty_name_is_an_error(run, server):
    done = run("--failover", "", "Hello")
    assert (done.returncode != 0, server.requests) == (True, [])
    assert "--failover was given an empty model name" in done.stderr
