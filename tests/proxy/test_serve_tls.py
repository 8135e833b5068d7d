"""`rillet serve` with --tls-cert and --tls-key."""

import base64
import os
import ssl
from datetime import UTC, datetime
from pathlib import Path

import click
import httpx2
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from proxy_harness import STREAMED, command, read_stream, text_in
from support import wire
from support.shells import eventually, in_thread
from support.wire import ASK, STORY

import rillet
from rillet._cli.commands.serve import serve
from rillet._proxy.server import tls_context
from rillet.testing import Cut, Raw, Reply, Status


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    ours = authority.issue_cert("127.0.0.1")
    certificate, key = ours.cert_chain_pems[0].bytes(), ours.private_key_pem.bytes()
    encrypted = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"dummy"),
    )
    contents = {
        "authority": authority.cert_pem.bytes(),
        "cert": certificate,
        "key": key,
        "both": key + certificate,
        "encrypted": encrypted,
        "other-key": authority.issue_cert("127.0.0.1").private_key_pem.bytes(),
        "rsa-key": trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes(),
        "damaged": certificate[:100] + certificate[200:],
        "empty": b"",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return {name: str(folder / name) for name in contents}


def test_calls_are_served_and_recovered_over_tls_only(server, files, tmp_path):
    trust = ssl.create_default_context(cafile=files["authority"])
    flags = ["--tls-cert", files["cert"], "--tls-key", files["key"]]
    with (
        command(server.url, tmp_path, *flags) as proxy,
        httpx2.Client(base_url=proxy.url, verify=trust, timeout=60) as http,
    ):

        def stream():
            with http.stream("POST", "/v1/messages", json=STREAMED) as response:
                return read_stream(response)

        assert proxy.url.startswith("https://")
        with pytest.raises(httpx2.TransportError):
            http.post(f"{proxy.url.replace('https', 'http')}/v1/messages", json=ASK)
        assert not server.requests

        server.add(Cut(after="mills"), Reply(STORY))
        events, is_whole = stream()
        assert is_whole and text_in(events) == STORY

        # More than the sockets hold, so the error waits in TLS's own buffer.
        pieces = [wire.text(0, "x" * 100_000)] * 50
        server.add(Raw(wire.sse(wire.START, wire.start(0), *pieces), ending="drop"), Status(401))
        events, is_whole = stream()
        assert not is_whole and events[-1]["error"]["type"] == "authentication_error"

        eventually(lambda: "outcome=failed" in proxy.log())
        assert 'outcome="recovered",route="messages"} 1.0' in http.get("/metrics").text
        proxy.terminate()
        assert proxy.wait(30) == 0
    assert len(proxy.log().splitlines()) == 3


@pytest.mark.parametrize("way", ["proxy"], indirect=True)
@pytest.mark.parametrize("is_loopback", [True, False])
def test_clear_text_beyond_loopback_gets_a_warning(way, caplog, monkeypatch, is_loopback):
    monkeypatch.setattr("rillet._proxy.server.is_loopback", lambda host: is_loopback)
    way.http().get("/health")
    assert ("clear text" in caplog.text) != is_loopback


@pytest.mark.parametrize("has_chain", [False, True])
def test_an_expired_certificate_gets_a_warning(server, tmp_path, has_chain):
    authority = trustme.CA().create_child_ca() if has_chain else trustme.CA()
    expired = authority.issue_cert("127.0.0.1", not_after=datetime(2020, 1, 1, tzinfo=UTC))
    expired.private_key_and_cert_chain_pem.write_to_path(both := str(tmp_path / "both"))
    with command(server.url, tmp_path, "--tls-cert", both, "--tls-key", both) as proxy:
        eventually(lambda: f"The certificate in {both} has expired" in proxy.log())


def test_one_file_may_hold_both(files):
    assert tls_context(files["both"], files["both"]).minimum_version >= ssl.TLSVersion.TLSv1_2


@pytest.mark.parametrize(
    ("certificate", "key", "problem"),
    [
        ("cert", None, "Give both"),
        (None, "key", "Give both"),
        ("key", "cert", "--tls-cert .*key has no PEM certificate"),
        ("empty", "key", "--tls-cert .*empty has no PEM certificate"),
        ("cert", "cert", "--tls-key .*cert has no PEM private key"),
        ("cert", "other-key", "other-key is not the key of"),
        ("cert", "rsa-key", "rsa-key is not the key of"),
        ("cert", "encrypted", "--tls-key .* is encrypted"),
        ("damaged", "key", "is damaged"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(files, certificate, key, problem):
    with pytest.raises(rillet.UsageError, match=problem) as raised:
        tls_context(files.get(certificate), files.get(key))
    assert Path(files["key"]).read_text().splitlines()[1] not in str(raised.value)


@pytest.mark.parametrize("encode", [bytes, base64.b64encode], ids=["pem", "base64"])
@pytest.mark.parametrize("variable", ["RILLET_TLS_CERT", "RILLET_TLS_KEY"])
def test_a_key_in_place_of_its_path_is_not_shown(files, monkeypatch, variable, encode):
    monkeypatch.setenv(variable, content := encode(Path(files["key"]).read_bytes()).decode())
    with pytest.raises(click.BadParameter, match="not its content") as raised:
        serve.make_context("serve", [])
    assert content[40:60] not in raised.value.format_message()


def test_a_certificate_may_come_through_a_pipe(server, files, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    written = in_thread(lambda: pipe.write_bytes(Path(files["cert"]).read_bytes()))
    with command(server.url, tmp_path, "--tls-cert", str(pipe), "--tls-key", files["key"]) as proxy:
        written.result()
        assert httpx2.get(f"{proxy.url}/health", verify=False, trust_env=False).is_success
