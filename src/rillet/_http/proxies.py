"""The proxy and the certificates that the environment gives for a URL."""

import ipaddress
import ssl
from importlib.util import find_spec
from typing import NamedTuple
from urllib.request import getproxies, proxy_bypass

import httpx2

from .._types.errors import UsageError
from .common import failure_of


class NetworkSettings(NamedTuple):
    proxy: httpx2.Proxy | None
    ssl_context: ssl.SSLContext


def network_settings(address: str, uses_proxies: bool) -> NetworkSettings:
    try:
        url = httpx2.URL(address)
        proxy = proxy_for(url) if uses_proxies else None
    except (httpx2.InvalidURL, UnicodeError) as error:
        raise failure_of(error, "misuse") from error
    https_proxy = proxy is not None and proxy.url.scheme == "https"
    if url.scheme == "http" and not https_proxy:
        # Loading the certificates takes longer than a local answer does.
        return NetworkSettings(proxy, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    try:
        context = httpx2.create_ssl_context()
    except OSError as error:
        raise UsageError(
            f"The CA certificates do not load ({error}). Check SSL_CERT_FILE."
        ) from None
    if proxy and https_proxy:
        proxy.ssl_context = context
    return NetworkSettings(proxy, context)


def proxy_for(url: httpx2.URL) -> httpx2.Proxy | None:
    proxies = getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or _is_exempt(url, proxies.get("no")):
        return None
    try:
        proxy = httpx2.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx2.InvalidURL):
        raise UsageError(f"{url.scheme.upper()}_PROXY or ALL_PROXY is not a proxy's URL.") from None
    if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
        raise UsageError('A SOCKS proxy needs one more package: pip install "httpx2[socks]".')
    return proxy


def _is_exempt(url: httpx2.URL, no_proxy: str | None) -> bool:
    if no_proxy is None:  # macOS and Windows keep such a list in the system's settings
        return bool(proxy_bypass(url.netloc.decode()))
    return any(_matches(entry.strip(), url) for entry in no_proxy.split(",") if entry.strip())


def _matches(entry: str, url: httpx2.URL) -> bool:
    """One entry of NO_PROXY, by the rules of httpx2, which does not export them."""
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return entry == "*" or _matches_name(entry, url)
    try:
        return ipaddress.ip_address(url.host) in network
    except ValueError:
        return False


def _matches_name(entry: str, url: httpx2.URL) -> bool:
    if "://" not in entry:
        if "/" in entry:
            return False
        is_pattern = entry.lower() == "localhost" or entry.startswith(("[", "*."))
        entry = f"all://{entry}" if is_pattern else f"all://*{entry}"
    try:
        pattern = httpx2.URL(entry)
    except httpx2.InvalidURL:
        return False
    if pattern.scheme not in ("all", url.scheme) or pattern.port not in (None, url.port):
        return False
    if pattern.host in ("", "*"):
        return True
    if pattern.host.startswith("*."):  # the subdomains alone
        return url.host.endswith(pattern.host[1:])
    if pattern.host.startswith("*"):  # the domain too
        return f".{url.host}".endswith(f".{pattern.host[1:]}")
    return url.host == pattern.host
