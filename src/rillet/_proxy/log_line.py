"""The proxy's line for one request. It has no header, query or error text, which may be secret."""

from .._secrets import Secrets
from .._types.message import total_usage
from .downstream import Downstream
from .relay import Relay

_TOKEN_COUNTS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
}
_MAX_VALUE_LENGTH = 200


def log_line(client: Downstream, relay: Relay | None, seconds: float) -> str:
    request = client.request
    fields: dict[str, object] = {"model": relay and relay.spec.model}
    fields["status"] = client.response.status if client.response is not None else "none"
    if relay:
        attempts = relay.inbox.attempts
        fields["requests"] = len(attempts)
        if attempts and attempts[-1].model != relay.spec.model:
            fields["failover"] = attempts[-1].model
    fields["time"] = f"{seconds:.2f}s"
    if relay:
        usage = total_usage(attempts)
        fields |= {label: usage.get(name) or None for name, label in _TOKEN_COUNTS.items()}
        failures = [attempt.outcome for attempt in attempts if attempt.outcome != "complete"]
        fields["failures"] = ",".join(failures) or None
        fields["request_id"] = relay.inbox.headers.request_id
    fields["ended"] = client.trouble or None
    secrets = relay.target.secrets if relay else Secrets(())

    def shown(value: object) -> str:
        return secrets.quote(str(value), _MAX_VALUE_LENGTH).replace(" ", "_")

    pairs = (f"{name}={shown(value)}" for name, value in fields.items() if value is not None)
    return " ".join([request.method, shown(request.rel_url.raw_path), *pairs])
