"""The fake server, made to speak as Bedrock, Vertex and Foundry do."""

import base64
import json
import re
import struct
from urllib.parse import unquote
from zlib import crc32

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import rillet
from rillet.testing import FakeServer, Raw, Request

EVENT_STREAM = {"content-type": "application/vnd.amazon.eventstream"}
ARN = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-opus-4-7"
AWS_KEYS = {
    "aws_access_key": "AKIADUMMYACCESS",
    "aws_secret_key": "dummy/secret+key",
    "aws_session_token": "dummy/session+token==",
}
# The arguments of each platform, which the official SDK's clients take too.
ARGUMENTS = {
    "Bedrock": {"aws_region": "us-east-1", **AWS_KEYS},
    "Vertex": {"region": "us-east5", "project_id": "my-project", "access_token": "ya29.dummy"},
    "Foundry": {"api_key": "dummy-foundry-key"},
}


def platform(name, **arguments):
    return getattr(rillet, name)(**ARGUMENTS[name] | arguments)


def header(name, value):
    return bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()


def prelude(total, header_size):
    lengths = struct.pack(">II", total, header_size)
    return lengths + struct.pack(">I", crc32(lengths))


def frame(headers, payload):
    if isinstance(headers, dict):
        headers = b"".join(header(name, value) for name, value in headers.items())
    start = prelude(16 + len(headers) + len(payload), len(headers)) + headers + payload
    return start + struct.pack(">I", crc32(start))


CHUNK = {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}


def chunk(event, headers=CHUNK, **options):
    data = base64.b64encode(json.dumps(event, **options).encode()).decode()
    return frame(headers, json.dumps({"bytes": data, "p": "abcdef"}).encode())


def exception(name, **payload):
    headers = {":exception-type": name, ":message-type": "exception"}
    return frame(headers, json.dumps(payload).encode())


def binary(*frames, **options):
    """Events are framed, and bytes pass as they are."""
    body = [item if isinstance(item, bytes) else chunk(item) for item in frames]
    return Raw(body, headers=EVENT_STREAM, **options)


def refusal(status, body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["content-type"] = "application/json"
    return Raw(json.dumps(body).encode(), status=status, headers=headers)


def is_signed(request, secret_key=AWS_KEYS["aws_secret_key"]):
    """Whether botocore makes the same signature from what the server received."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/([\w-]+)/bedrock/aws4_request, "
    pattern += r"SignedHeaders=(\S+), Signature=(\w+)"
    key, region, names, signature = re.fullmatch(pattern, request.headers["authorization"]).groups()
    body = json.dumps(request.body, ensure_ascii=False, separators=(",", ":")).encode()
    assert len(body) == int(request.headers["content-length"])
    signed = {name: request.headers[name] for name in names.split(";")}
    received = AWSRequest("POST", f"http://{signed['host']}{request.path}", signed, body)
    received.context["timestamp"] = signed["x-amz-date"]
    auth = SigV4Auth(Credentials(key, secret_key), "bedrock", region)
    text = auth.string_to_sign(received, auth.canonical_request(received))
    return auth.signature(text, received) == signature


class PlatformServer(FakeServer):
    """It tells the platform by the path. `received` has the requests as they came."""

    def __init__(self, *script, **options):
        self.received = []
        super().__init__(*script, **options)

    def _playback(self, request):
        self.received.append(request)
        path = request.path.partition("?")[0]
        if found := re.fullmatch(r"/model/([^/]+)/([a-z-]+)", path):
            return self._as_bedrock(request, unquote(found[1]), found[2])
        if found := re.fullmatch(r"/projects/.*/models/([^/]+):(?:streamR|r)awPredict", path):
            counts = found[1] == "count-tokens"
            return self._play(request, {"model": unquote(found[1])} | request.body, counts)
        return super()._playback(request)

    def _play(self, request, body, counts):
        path = "/v1/messages/count_tokens" if counts else "/v1/messages"
        return super()._playback(Request("POST", path, request.headers, body))

    def _as_bedrock(self, request, model, action):
        counts, streams, body = action == "count-tokens", action.endswith("stream"), request.body
        if counts:
            body = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
        is_raw = bool(self._script) and isinstance(self._script[0], Raw)
        playback = self._play(request, body | {"model": model, "stream": streams}, counts)
        headers, sent = dict(playback.headers), playback.body
        headers["x-amzn-requestid"] = headers.pop("request-id")
        if playback.status == 200 and not is_raw:
            if counts:
                sent = [part.replace(b"input_tokens", b"inputTokens") for part in sent]
            elif headers["content-type"] == "text/event-stream":
                sent, headers = map(_reframed, sent), headers | EVENT_STREAM
        return playback._replace(headers=headers, body=sent)


def _reframed(item):
    if not (item and isinstance(item, bytes)):
        return item
    if not item.endswith(b"\n\n"):  # an event that a fault has cut
        return chunk({"type": "ping"})[:40]
    event = json.loads(item.partition(b"data: ")[2])
    if event["type"] == "error":
        return exception("modelStreamErrorException", message=event["error"]["message"])
    return chunk(event)
