"""Each platform's errors: the class, the name, the remedy, and whether there is a retry."""

import io
import logging
import traceback

import pytest
from support.platforms import ARGUMENTS, binary, exception, frame, platform, refusal
from support.wire import ASK, START, saying

import rillet
from rillet.testing import Raw


def aws(status, name, message="No", **fields):
    kind = f"{name}:http://internal.amazon.com/coral/com.amazon.bedrock/"
    return "Bedrock", refusal(status, {"message": message, **fields}, x_amzn_errortype=kind), name


def in_stream(name, **payload):
    return "Bedrock", binary(START, exception(name, **{"message": "No"} | payload)), name


def google(status, name, wrap=lambda body: body):
    body = {"error": {"code": status, "message": "No", "status": name}}
    return "Vertex", refusal(status, wrap(body)), name


def azure(status, code, name):
    return "Foundry", refusal(status, {"error": {"code": code, "message": "No"}}), name


ON_DEMAND = "Invocation of model ID x with on-demand throughput isn’t supported."
UNKNOWN_MODEL = "The provided model identifier is invalid."
ERROR_FRAME = {":message-type": "error", ":error-code": "InternalFailure", ":error-message": "No"}
RETRIED = [
    (aws(429, "ThrottlingException"), 429, "slow_down"),
    (aws(429, "ModelNotReadyException"), 429, "slow_down"),
    (aws(408, "ModelTimeoutException"), 408, "try_later"),
    (aws(503, "ServiceUnavailableException"), 503, "server_fault"),
    (aws(424, "ModelErrorException", originalStatusCode=500), 500, "server_fault"),
    (in_stream("throttlingException"), 429, "slow_down"),
    (in_stream("internalServerException"), 500, "server_fault"),
    (in_stream("serviceUnavailableException", message=None, Message="No"), 503, "server_fault"),
    (in_stream("modelTimeoutException"), 408, "try_later"),
    (in_stream("modelStreamErrorException", originalStatusCode=400), 500, "server_fault"),
    (in_stream("modelStreamErrorException", originalStatusCode=529), 529, "server_fault"),
    (("Bedrock", binary(frame(ERROR_FRAME, b"")), "InternalFailure"), 500, "server_fault"),
    (google(429, "RESOURCE_EXHAUSTED", lambda body: [body]), 429, "raise_quota"),
    (google(503, "UNAVAILABLE"), 503, "server_fault"),
    (azure(429, "429", None), 429, "slow_down"),
]
FINAL = [
    (aws(400, "ValidationException"), 400, "correct_request"),
    (aws(400, "ValidationException", ON_DEMAND), 400, "use_inference_profile"),
    (aws(400, "ValidationException", UNKNOWN_MODEL), 400, "check_region"),
    (aws(400, "ValidationException", "Invalid `signature` in `thinking`"), 400, "correct_request"),
    (aws(400, "ValidationException", "Input is too long"), 400, "shorten_conversation"),
    (aws(400, "ServiceQuotaExceededException"), 400, "raise_quota"),
    (aws(403, "AccessDeniedException"), 403, "check_model_access"),
    (aws(403, "AccessDeniedException", "Bearer Token has expired"), 403, "check_aws_credentials"),
    (aws(403, "ExpiredTokenException"), 403, "check_aws_credentials"),
    (aws(403, "InvalidSignatureException"), 403, "check_aws_credentials"),
    (aws(404, "ResourceNotFoundException"), 404, "check_region"),
    (aws(424, "ModelErrorException", originalStatusCode=400), 424, "correct_request"),
    (
        ("Bedrock", refusal(400, {"__type": "a#Bad", "message": "No"}), "Bad"),
        400,
        "correct_request",
    ),
    (in_stream("validationException"), 400, "correct_request"),
    (google(400, "FAILED_PRECONDITION"), 400, "check_region"),
    (google(401, "UNAUTHENTICATED"), 401, "check_google_credentials"),
    (google(403, "PERMISSION_DENIED"), 403, "check_model_access"),
    (google(404, "NOT_FOUND", lambda body: [body]), 404, "check_region"),
    (azure(401, "401", None), 401, "check_foundry_credentials"),
    (azure(404, "DeploymentNotFound", "DeploymentNotFound"), 404, "check_deployment"),
]


@pytest.mark.parametrize(
    ("case", "status", "remedy", "requests"),
    [(*row, 2) for row in RETRIED] + [(*row, 1) for row in FINAL],
)
def test_an_error_is_read_as_its_platform_means_it(server, case, status, remedy, requests):
    name, response, kind = case
    server.add(response, response)
    client = server.client(platform=platform(name), max_retries=1)
    with pytest.raises(rillet.APIStatusError) as caught, client.messages.stream(**ASK) as stream:
        stream.get_final_message()
    error = caught.value
    assert (error.status_code, error.type, error.remedy) == (status, kind, remedy)
    assert getattr(type(error), "status_code", 424) == status
    assert (len(server.received), error.request_id) == (requests, f"req_fake_{requests}")
    assert "{" not in str(error) and (kind or "") in str(error)


def test_foundrys_gateway_has_a_request_id_of_its_own(server):
    body = {"statusCode": 401, "message": "The access token has expired."}
    server.add(refusal(401, body, request_id="", apim_request_id="apim-1"))
    with pytest.raises(rillet.AuthenticationError, match=r"has expired.*Foundry") as caught:
        server.client(platform=platform("Foundry")).messages.create(**ASK)
    assert caught.value.request_id == "apim-1"


def test_a_count_that_is_not_bedrocks_is_an_error(server):
    server.add(Raw(b'{"count": 3}'))
    with pytest.raises(rillet.APIResponseValidationError, match="inputTokens"):
        server.client(platform=platform("Bedrock")).messages.count_tokens(**ASK)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_no_credential_shows_when_the_server_echoes_it(server, caplog, name):
    def echo(request):
        said = f"No: {request.headers}"
        if name == "Bedrock" and len(server.received) == 1:
            return binary(*saying("Hello")[:3], {"type": "error", "error": {"message": said}})
        return refusal(503 if len(server.received) == 1 else 400, {"message": said}, echo=said)

    server._respond, recording = echo, io.BytesIO()
    caplog.set_level(logging.INFO, "httpcore2")  # it logs the response's headers as they came
    caplog.set_level(logging.DEBUG)
    client = server.client(platform=platform(name), recovery="restart")
    stream = client.messages.stream(**ASK, recorder=rillet.Recorder(recording))
    with pytest.raises(rillet.BadRequestError) as caught, stream:
        stream.get_final_message()
    error = caught.value
    places = [
        "".join(traceback.format_exception(error)),
        caplog.text,
        recording.getvalue().decode(),
    ]
    for shown in [*places, repr(vars(error))]:
        assert "[redacted]" in shown and "dummy" not in shown.lower()
        assert server.received[0].headers.get("authorization", "dummy")[-40:] not in shown
