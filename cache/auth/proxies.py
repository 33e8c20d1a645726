"""Finds the HTTP proxy that the environment names for a server."""

import ipaddress
import re
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit


def proxy_for(server: str) -> str | None:
    """Follows Go, whose rules for NO_PROXY differ from urllib's. Loopback is never proxied."""
    url = urlsplit(server)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    proxies = urllib.request.getproxies_environment()
    exempt = ("127.0.0.0/8", "::1", *proxies.get("no", "").lower().split(","))
    if host == "localhost" or any(_exempts(each.strip(), host, port) for each in exempt):
        return None
    proxy = proxies.get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _exempts(entry: str, host: str, port: int) -> bool:
    if entry == "*":
        return True
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", entry):
        return int(with_port[2]) == port and _exempts(with_port[1].strip("[]"), host, port)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        # With a leading "." or "*.", an entry stands for the subdomains alone.
        domain = re.sub(r"^\*?\.", "", entry)
        return bool(domain) and (host == entry or host.endswith(f".{domain}"))
    with suppress(ValueError):
        return address in ipaddress.ip_network(entry, strict=False)
    return False
