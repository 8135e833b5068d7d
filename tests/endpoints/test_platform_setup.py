"""Arguments and variables, and the requests that they make beside the official SDK's."""

import base64
import json
import subprocess
import sys

import anthropic
import pytest
from support.platforms import ARGUMENTS, ARN, AWS_KEYS, is_signed, platform
from support.wire import ASK

import rillet
from rillet import Bedrock, Foundry, Vertex
from rillet._client.arguments import call_spec
from rillet._core.queue import limit_key
from rillet.testing import Reply

PROMPT = {
    "messages": ASK["messages"],
    "system": "Be brief.",
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "extra_headers": {"anthropic-beta": "one, two", "anthropic-user-profile-id": "uprof_1"},
}
COMPARED_HEADERS = [
    *("authorization", "x-api-key", "api-key", "x-amz-security-token"),
    *("anthropic-beta", "anthropic-user-profile-id", "content-type"),
]


def essentials(request):
    headers = {name: request.headers.get(name) for name in COMPARED_HEADERS}
    if "AWS4" in (headers["authorization"] or ""):
        assert is_signed(request)
        key, _, *scope = headers["authorization"].partition(",")[0].split("/")
        headers["authorization"] = key, scope
    body = request.body
    if "input" in body:
        body = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
    return request.path, headers, body


@pytest.mark.parametrize(
    ("name", "arguments", "model"),
    [
        ("Bedrock", ARGUMENTS["Bedrock"], ARN),
        ("Bedrock", {"aws_region": "eu-west-1", "api_key": "dummy"}, "eu.anthropic.claude-opus-5"),
        ("Vertex", ARGUMENTS["Vertex"], "claude-opus-4-7@20260101;x/y"),
        ("Foundry", ARGUMENTS["Foundry"], "my-deployment"),
        ("Foundry", {"azure_ad_token_provider": lambda: "entra", "api_key": "unused"}, "mine"),
    ],
)
def test_our_requests_agree_with_the_official_sdks(server, name, arguments, model):
    arguments = arguments | {"base_url": server.url}
    theirs = getattr(anthropic, f"Anthropic{name}")(**arguments)
    for client in (theirs, rillet.Client(platform=getattr(rillet, name)(**arguments))):
        server.add(Reply("One"), Reply("Two"))
        with client:
            client.messages.create(model=model, max_tokens=3000, **PROMPT)
            with client.messages.stream(model=model, max_tokens=3000, **PROMPT) as stream:
                assert "".join(stream.text_stream) == "Two"
            assert client.messages.count_tokens(model=model, **PROMPT).input_tokens
    requests = list(map(essentials, server.received))
    assert requests[3:] == requests[:3]


@pytest.mark.parametrize(
    ("name", "model", "version"),
    [
        ("Bedrock", "global.anthropic.claude-sonnet-4-6", "bedrock-2023-05-31"),
        ("Bedrock", "us.anthropic.claude-sonnet-4-20250514-v1:0", "bedrock-2023-05-31"),
        ("Bedrock", "anthropic.claude-3-7-sonnet-20250219-v1:0", "bedrock-2023-05-31"),
        ("Bedrock", "arn:aws:bedrock:eu:1:application-inference-profile/x", "bedrock-2023-05-31"),
        ("Bedrock", "us.anthropic.claude-opus-4-7", "2026-10-21"),
        ("Bedrock", "anthropic.claude-sonnet-5", "2026-10-21"),
        ("Vertex", "claude-sonnet-4@20250514", "vertex-2023-10-16"),
        ("Vertex", "claude-opus-5", "2026-10-21"),
    ],
)
def test_the_version_suits_the_model_unless_the_caller_gives_one(server, name, model, version):
    server.add(Reply("One"), Reply("Two"))
    messages = server.client(platform=platform(name)).messages
    messages.create(**ASK | {"model": model})
    messages.create(**ASK | {"model": model}, extra_body={"anthropic_version": "mine"})
    assert [request.body["anthropic_version"] for request in server.received] == [version, "mine"]


def test_betas_join_those_in_bedrocks_body(server):
    server.add(Reply("Hi"))
    messages = server.client(platform=platform("Bedrock")).messages
    messages.create(**ASK, betas=["b", "a", "b"], extra_body={"anthropic_beta": ["a"]})
    assert server.received[0].body["anthropic_beta"] == ["a", "b"]


KEYS = {"AWS_BEARER_TOKEN_BEDROCK": "k", "ANTHROPIC_FOUNDRY_API_KEY": "k"}
GOOGLE = "aiplatform.googleapis.com/v1"


@pytest.mark.parametrize(
    ("kind", "variables", "url"),
    [
        (Bedrock, {"AWS_DEFAULT_REGION": "eu-west-1"}, "bedrock-runtime.eu-west-1.amazonaws.com"),
        (
            Bedrock,
            {"AWS_REGION": "r", "AWS_DEFAULT_REGION": "d"},
            "bedrock-runtime.r.amazonaws.com",
        ),
        (Bedrock, {"AWS_REGION": "r", "ANTHROPIC_BEDROCK_BASE_URL": "https://gw/v1/"}, "gw/v1"),
        (Vertex, {"CLOUD_ML_REGION": "global"}, GOOGLE),
        (Vertex, {"CLOUD_ML_REGION": "eu"}, "aiplatform.eu.rep.googleapis.com/v1"),
        (Vertex, {"CLOUD_ML_REGION": " us-east5\n"}, f"us-east5-{GOOGLE}"),
        (Vertex, {"CLOUD_ML_REGION": "r", "ANTHROPIC_VERTEX_BASE_URL": "https://gw/v1"}, "gw/v1"),
        (Foundry, {"ANTHROPIC_FOUNDRY_RESOURCE": "mine"}, "mine.services.ai.azure.com/anthropic"),
        (Foundry, {"ANTHROPIC_FOUNDRY_BASE_URL": "https://gw/a/v1/messages"}, "gw/a"),
    ],
)
def test_the_address_comes_from_the_platforms_variables(monkeypatch, kind, variables, url):
    for name, value in (KEYS | variables | {"ANTHROPIC_BASE_URL": "https://other"}).items():
        monkeypatch.setenv(name, value)
    assert rillet.Client(platform=kind()).base_url == f"https://{url}"


def test_bedrocks_region_may_come_from_the_profile(monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[profile work]\nregion = ap-south-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert "ap-south-1" in rillet.Client(platform=Bedrock(aws_profile="work")).base_url


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Bedrock(**AWS_KEYS), "needs a region"),
        (lambda: Bedrock(aws_profile="missing"), r"profile \(missing\) could not be found"),
        (lambda: platform("Bedrock", api_key="dummy"), "both AWS credentials and a key"),
        (lambda: platform("Bedrock", aws_secret_key=None), "together"),
        (lambda: platform("Bedrock", aws_region="example.com/"), "letters, digits and hyphens"),
        (lambda: Vertex(), "needs a region"),
        (lambda: platform("Vertex", project_id=None), "needs a project"),
        (lambda: platform("Vertex", access_token="two words"), "has a space"),
        (lambda: Vertex(region="eu", credentials="ya29.dummy"), "goes in access_token="),
        (lambda: Foundry(resource="mine"), "has no credentials"),
        (lambda: Foundry(azure_ad_token_provider="token"), "takes a function"),
        (lambda: platform("Foundry"), "needs a resource"),
        (lambda: platform("Foundry", resource="a", base_url="https://b"), "Drop one"),
        (lambda: platform("Foundry", resource="https://a.example"), "such as 'my-resource'"),
        (lambda: "bedrock", r"takes rillet.Bedrock\(...\)"),
    ],
)
def test_a_wrong_setting_says_what_to_change(make, words):
    with pytest.raises(rillet.UsageError, match=words):
        rillet.Client(platform=make())


def test_a_key_tells_endpoints_and_credentials_apart_and_hides_them():
    def keys():
        options = [{"api_key": "dummy-1"}, {"api_key": "dummy-2"}]
        options += [{"platform": platform(name)} for name in ARGUMENTS]
        options += [
            {"platform": platform("Bedrock", aws_access_key="dummy")},
            {"platform": platform("Vertex", project_id="dummy")},
            {"platform": platform("Foundry", api_key="dummy")},
        ]
        clients = [rillet.Client(base_url=url, **o) for o in options for url in urls]
        return [
            limit_key(call_spec(c._settings, "messages", ASK), c._settings.endpoint)
            for c in clients
        ]

    urls = ["https://a.example", "https://b.example"]
    assert keys() == keys() and len(set(keys())) == 16
    assert "dummy" not in repr([keys(), *map(platform, ARGUMENTS)])


WITHOUT_EXTRAS = """
import sys
sys.modules |= dict.fromkeys(["botocore", "google", "requests"])
import rillet
url, ask = sys.argv[1], {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
for platform in (
    rillet.Bedrock(aws_region="r", api_key="dummy"),
    rillet.Vertex(region="r", project_id="p", access_token="dummy"),
    rillet.Foundry(api_key="dummy"),
):
    with rillet.Client(platform=platform, base_url=url).messages.stream(model="m", **ask) as stream:
        print(stream.get_final_message().text)
for make in (lambda: rillet.Bedrock(aws_region="r"), lambda: rillet.Vertex(region="r")):
    try:
        make()
    except rillet.UsageError as error:
        print(error)
"""


def test_only_fetched_credentials_need_an_extra(server):
    server.add(Reply("One"), Reply("Two"), Reply("Three"))
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS, server.url], text=True)
    assert said.startswith("One\nTwo\nThree\n")
    assert 'pip install "rillet[bedrock]"' in said and 'pip install "rillet[vertex]"' in said
