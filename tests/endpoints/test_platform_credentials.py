"""Credentials that expire, and the services that issue them: all dummies, on loopback."""

import asyncio
import io
import itertools
import json
import socket
import sys
import threading
import traceback

import botocore.session
import google.auth.exceptions
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.oauth2.credentials import Credentials
from support.platforms import is_signed, refusal
from support.shells import quick_retry
from support.wire import ASK, STORY

import rillet
from rillet import Bedrock, Foundry, Vertex
from rillet._client.arguments import call_spec
from rillet.testing import Cut, FakeServer, Reply, Status, replay

EXPIRED = refusal(403, {"message": "It has expired"}, x_amzn_errortype="ExpiredTokenException")


def sent(server, header="authorization"):
    return [request.headers[header] for request in server.received]


def token(number, seconds=3600):
    return refusal(200, {"access_token": f"ya29.token-{number}", "expires_in": seconds})


@pytest.fixture
def issuer():
    with FakeServer() as fake:
        yield fake


@pytest.fixture
def refusing_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def vertex(token_url):
    user = {"refresh_token": "dummy-refresh", "client_id": "id", "client_secret": "dummy-secret"}
    credentials = Credentials(None, token_uri=token_url, **user)
    return Vertex(region="eu", project_id="p", credentials=credentials)


def test_a_google_token_is_renewed_when_it_is_due_and_not_before(connect, server, issuer):
    issuer.add(token(1, seconds=60), token(2))
    server.add(Cut(after="March"), Reply(STORY), Reply("Again"))
    client = connect(platform=vertex(issuer.url))
    spec = call_spec(client._settings, "messages", ASK)
    owner = client._settings.endpoint.owner(spec)
    with client.messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == STORY
    other = client.with_options(max_retries=0)
    other.messages.create(**ASK)
    assert sent(server) == [f"Bearer ya29.token-{n}" for n in (1, 2, 2)]
    assert other._settings.endpoint.owner(spec) == owner


def test_a_refused_google_token_is_renewed_once(connect, server, issuer):
    issuer.add(token(1), token(2), token(3))
    server.add(Status(401), Reply("Hi"), Status(401), Status(401))
    messages = connect(platform=vertex(issuer.url), max_retries=0).messages
    assert [attempt.status_code for attempt in messages.create(**ASK).attempts] == [401, 200]
    with pytest.raises(rillet.AuthenticationError, match="gcloud auth"):
        messages.create(**ASK)
    assert sent(server) == [f"Bearer ya29.token-{n}" for n in (1, 2, 2, 3)]


def test_calls_that_come_together_share_each_new_token(server, issuer):
    issuer.add(token(1), token(2))
    server._respond = lambda r: Status(401) if "-1" in r.headers["authorization"] else Reply("Hi")

    async def main():
        async with server.async_client(platform=vertex(issuer.url)) as client:
            return await asyncio.gather(*(client.messages.create(**ASK) for _ in range(20)))

    assert [message.text for message in asyncio.run(main())] == ["Hi"] * 20
    assert len(issuer.requests) == 2


def test_default_credentials_bring_their_project(server, issuer, monkeypatch, tmp_path):
    key = rsa.generate_private_key(65537, 1024).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "a@b.example", "project_id": "its-own"}
    file = tmp_path / "account.json"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    messages = server.client(platform=Vertex(region="eu")).messages
    with pytest.raises(rillet.CredentialsError, match=r"account\.json was not found"):
        messages.create(**ASK)
    file.write_text(json.dumps(account | {"private_key": key.decode(), "token_uri": issuer.url}))
    issuer.add(token(1))
    server.add(Reply("Hi"))
    messages.create(**ASK)
    assert server.received[0].path.startswith("/projects/its-own/locations/eu/")
    assert sent(server) == ["Bearer ya29.token-1"]


def test_a_token_servers_refusal_is_final_and_shows_no_secret(server, issuer):
    said = "dummy-refresh with dummy-secret was revoked"
    issuer.add(refusal(400, {"error": "invalid_grant", "error_description": said}))
    with pytest.raises(rillet.CredentialsError, match=r"invalid_grant.*revoked") as caught:
        server.client(platform=vertex(issuer.url)).messages.create(**ASK)
    assert "dummy" not in "".join(traceback.format_exception(caught.value))
    assert (len(issuer.requests), server.received) == (1, [])


def test_a_token_server_that_is_down_is_retried(server, refusing_url):
    with pytest.raises(rillet.APIConnectionError, match=r"Google's tokens.*Gave up after 4"):
        server.client(platform=vertex(refusing_url)).messages.create(**ASK)


def test_an_answer_survives_a_failed_renewal_or_else_comes_with_the_error(server):
    class Flaky:
        token, expired = None, True

        def refresh(self, request):
            if problem := next(problems):
                raise problem
            self.token = "ya29.token"

    busy = google.auth.exceptions.RefreshError("busy", retryable=True)
    problems = iter([None, busy, None, None, google.auth.exceptions.RefreshError("revoked")])
    server.add(Cut(after="March"), Reply(STORY), Cut(after="March"), Reply(STORY))
    client = server.client(platform=Vertex(region="eu", project_id="p", credentials=Flaky()))
    with client.messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == STORY
    with pytest.raises(rillet.CredentialsError) as caught, client.messages.stream(**ASK) as stream:
        stream.get_final_message()
    assert "March" in caught.value.partial.text


def write_profile(path, number):
    keys = f"aws_access_key_id = KEY{number}\naws_secret_access_key = secret-{number}"
    path.write_text(f"[work]\n{keys}\naws_session_token = session-{number}\n")


def test_an_expired_profile_is_read_again(connect, server, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    write_profile(file, 1)
    server.add(Reply("One"), EXPIRED, Reply("Two"))
    messages = connect(platform=Bedrock(aws_region="r", aws_profile="work")).messages
    messages.create(**ASK)
    write_profile(file, 2)
    assert messages.create(**ASK).text == "Two"
    assert sent(server, "x-amz-security-token") == ["session-1", "session-1", "session-2"]
    assert is_signed(server.received[2], "secret-2")


def test_expired_keys_in_variables_are_not_sent_twice(server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "KEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    server.add(EXPIRED)
    with pytest.raises(rillet.PermissionDeniedError, match="renew them"):
        server.client(platform=Bedrock(aws_region="r")).messages.create(**ASK)
    assert [is_signed(request, "secret") for request in server.received] == [True]


def role_keys(number, expiry):
    keys = {"AccessKeyId": f"KEY{number}", "SecretAccessKey": f"secret-{number}"}
    return refusal(200, keys | {"Token": f"session-{number}", "Expiration": expiry})


def test_a_roles_keys_are_renewed_before_they_expire(server, issuer, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", issuer.url)
    issuer.add(role_keys(1, "2001-01-01T00:00:00Z"), role_keys(2, "2999-01-01T00:00:00Z"))
    server.add(Reply("One"), Reply("Two"))
    messages = server.client(platform=Bedrock(aws_region="r")).messages
    assert [messages.create(**ASK).text for _ in range(2)] == ["One", "Two"]
    assert sent(server, "x-amz-security-token") == ["session-2"] * 2


def test_an_aws_credential_service_that_is_down_is_retried(server, refusing_url, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{refusing_url}/secret-path")
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    client = server.client(platform=Bedrock(aws_region="r"), retry=quick_retry(max_retries=1))
    with pytest.raises(rillet.APIConnectionError, match="Gave up after 2") as caught:
        client.messages.create(**ASK)
    assert "secret-path" not in str(caught.value)


def test_a_credential_process_that_fails_is_quoted(server, monkeypatch, tmp_path):
    command = f"{sys.executable} -S -c \"import sys; sys.exit('Log in first')\""
    (tmp_path / "config").write_text(f"[profile work]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(rillet.CredentialsError, match="Log in first"):
        server.client(platform=Bedrock(aws_region="r", aws_profile="work")).messages.create(**ASK)


def test_no_aws_credentials(server, monkeypatch):
    monkeypatch.setattr(botocore.session.Session, "get_credentials", lambda self: None)
    with pytest.raises(rillet.CredentialsError, match=r"No AWS credentials.*AWS_PROFILE"):
        server.client(platform=Bedrock(aws_region="r")).messages.create(**ASK)


def test_foundrys_provider_is_asked_for_each_request(connect, server):
    numbers = itertools.count(1)

    async def later():
        return f"entra-{next(numbers)}"

    provider = later if connect.is_async else lambda: f"entra-{next(numbers)}"
    server.add(Cut(after="March"), Status(401), Reply(STORY))
    client = connect(platform=Foundry(azure_ad_token_provider=provider))
    with client.messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == STORY
    assert sent(server) == [f"Bearer entra-{n}" for n in (1, 2, 3)]


def test_a_call_whose_token_was_renewed_replays_as_one_call(server):
    server.add(Status(401), Cut(after="March"), Status(401), Reply(STORY))
    client, file = (
        server.client(platform=Foundry(azure_ad_token_provider=lambda: "t")),
        io.BytesIO(),
    )
    with client.messages.stream(**ASK, recorder=rillet.Recorder(file)) as stream:
        stream.get_final_message()
    [message] = [stream.get_final_message() for stream in replay(file.getvalue())]
    assert (message.text, len(message.attempts)) == (STORY, 4)


def raising(error):
    def provider():
        raise error

    return provider


@pytest.mark.parametrize(
    ("provider", "kind", "words"),
    [
        (lambda: None, rillet.CredentialsError, "returned a NoneType"),
        (lambda: "a\r\nb", rillet.CredentialsError, "line break"),
        (lambda: asyncio.sleep(0), rillet.CredentialsError, "needs an AsyncClient"),
        (raising(KeyError("x")), rillet.CredentialsError, "raised KeyError"),
        (raising(ConnectionResetError()), rillet.APIConnectionError, "Gave up after 4"),
    ],
)
def test_a_provider_that_gives_no_token(server, provider, kind, words):
    with pytest.raises(kind, match=words):
        server.client(platform=Foundry(azure_ad_token_provider=provider)).messages.create(**ASK)


@pytest.mark.parametrize("name", ["Bedrock", "Vertex", "Foundry"])
def test_slow_credentials_leave_the_loop_free_and_obey_the_total(server, monkeypatch, name):
    released = threading.Event()

    def block(*_):
        assert released.wait(20)

    monkeypatch.setattr(botocore.session.Session, "get_credentials", block)
    monkeypatch.setattr(Credentials, "refresh", block)
    slow = {
        "Bedrock": Bedrock(aws_region="r"),
        "Vertex": vertex(server.url),
        "Foundry": Foundry(azure_ad_token_provider=block),
    }

    async def main():
        timeouts = rillet.Timeouts(total=0.05)
        async with server.async_client(platform=slow[name], timeouts=timeouts) as client:
            with pytest.raises(rillet.APITimeoutError, match="waiting for credentials"):
                await client.messages.create(**ASK)
        released.set()

    asyncio.run(main())
