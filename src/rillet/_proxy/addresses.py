"""Where the proxy listens, and the one server that it talks to."""

import errno
import ipaddress
import socket
from urllib.parse import urlsplit

from .._targets.endpoint import DEFAULT_BASE_URL, Endpoint, variable
from .._types.errors import UsageError


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UsageError(
                f"Port {port} is already in use. Choose another with --port; 0 takes a free one."
            ) from None
        raise UsageError(f"The proxy cannot listen on {host!r}, port {port}: {error}.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def choose_upstream(given: str | None, listener: socket.socket) -> str:
    """The base URL of `--upstream`, else of the environment, else of Anthropic's API."""
    source = "ANTHROPIC_BASE_URL" if given is None else "--upstream"
    url = variable(source) or DEFAULT_BASE_URL if given is None else given
    try:
        upstream = Endpoint(url, {}, {}, {}).base_url
    except UsageError as error:
        raise UsageError(f"{error.cause} Correct {source}.") from None
    if "@" in urlsplit(url).netloc or urlsplit(url).query:
        raise UsageError(
            f"The URL in {source} has a login or a query in it. The proxy holds no credential, "
            "so take that part out, and let each client send its own."
        )
    if not _leads_to(upstream, listener):
        return upstream
    if given is None:  # the variable is set for the proxy's clients
        return DEFAULT_BASE_URL
    raise UsageError(f"--upstream {upstream} is the proxy itself. Give the API's address.")


def _leads_to(url: str, listener: socket.socket) -> bool:
    """A longer way back, as through another proxy, shows only when a request comes round."""
    parts = urlsplit(url)
    own_host, own_port = listener.getsockname()[:2]
    if (parts.port or {"http": 80, "https": 443}[parts.scheme]) != own_port:
        return False
    try:
        found = socket.getaddrinfo(parts.hostname, own_port, listener.family)
    except (OSError, UnicodeError):
        return False
    own = ipaddress.ip_address(own_host)
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    if own.is_unspecified:
        return any(_is_this_machine(str(address), listener.family) for address in addresses)
    return any(address == own or address.is_unspecified for address in addresses)


def _is_this_machine(address: str, family: int) -> bool:
    with socket.socket(family) as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True
