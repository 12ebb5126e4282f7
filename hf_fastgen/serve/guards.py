"""Who may call the server, and how much they may send."""

import hashlib
import hmac
import ipaddress
import re

from fastapi import Request

from hf_fastgen.protocol.errors import RequestError

MOST_BYTES = 4 * 2**20  # of a body
_HOST = re.compile(r"\[(.*)\]|[^:]*")  # without its port


class Guard:
    def __init__(self, keys: list[str]) -> None:
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def refuse_pages(self, request: Request) -> None:
        """A browser names the page that makes a request, except in a GET to the page's own host."""
        headers = request.headers
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise RequestError("A page in a browser cannot call this server.", status=403)
        # A page can have its own name resolve to the loopback address.
        if not (self._digests or _is_loopback(headers.get("host", "localhost"))):
            raise RequestError("Without --api-key, the URL has to name localhost or a loopback address.", status=403)

    def caller_of(self, request: Request) -> bytes:
        """The digest of the request's key. A server without keys takes any, and still tells their callers apart."""
        self.refuse_pages(request)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1") if scheme.lower() == "bearer" else b"").digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if matches and not any(matches):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise RequestError(message, code="invalid_api_key", status=401)
        return digest


def _is_loopback(host: str) -> bool:
    match = _HOST.match(host)
    name = match[1] or match[0] if match else ""
    try:
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


async def body_of(request: Request) -> bytes:
    """Reads no further than the limit."""
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise RequestError(f"A body may have {MOST_BYTES:,} bytes at most.", code="request_too_large", status=413)
