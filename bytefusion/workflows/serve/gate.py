"""Who may ask, and what is refused before a request's body is read."""

from __future__ import annotations

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from bytefusion.workflows.serve.menu import Refusal


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def require_entry(headers: Headers, api_key: str | None) -> None:
    if api_key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if not (right and scheme.lower() == "bearer"):
            raise Refusal("Send this server's key as `Authorization: Bearer KEY`.", status=401)
        return
    # A web page can post to loopback, and can point a name of its own at it to read the answer.
    places = f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")
    if not all(map(_is_local, places)):
        raise Refusal(
            "With no API key, this server answers only under a loopback name such as localhost. "
            "Behind a proxy, set BYTEFUSION_API_KEY.",
            status=403,
        )


def require_length(headers: Headers, limit: int) -> None:
    length = headers.get("content-length", "")
    if length.isdecimal() and int(length) > limit:
        raise too_large(limit)


def too_large(limit: int) -> Refusal:
    return Refusal(f"The request is over the limit of {limit:,} bytes.", status=413)


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
