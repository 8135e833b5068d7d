"""Test an agent without a key: pytest examples/test_file_agent.py"""

from file_agent import ask

from rillet.testing import Cut, FakeServer, Reply, Status, ToolCall


def last_result(server):
    return server.requests[-1].body["messages"][2]["content"][0]


def test_it_reads_a_file_and_answers_through_a_bad_network(tmp_path):
    (tmp_path / "notes.txt").write_text("High tide is at six.")
    with FakeServer(
        Status(429),
        Reply(ToolCall("read_file", {"path": "notes.txt"})),
        Cut(after="say that"),
        Reply("The notes say that high tide is at six."),
    ) as server:
        answer = ask(server.client(), tmp_path, "When is high tide?")

    assert answer == "The notes say that high tide is at six."
    assert last_result(server)["content"] == "High tide is at six."


def test_it_stays_inside_its_folder(tmp_path):
    with FakeServer(Reply(ToolCall("list_files", {"path": ".."})), Reply("I may not.")) as server:
        ask(server.client(), tmp_path, "What is one level up?")

    assert last_result(server)["is_error"]
    assert "outside the folder" in last_result(server)["content"]
