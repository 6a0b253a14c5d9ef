"""Calls to Triton's HTTP routes with the standard library, which a probe imports quickly."""

import contextlib
import http.client
from collections.abc import Mapping
from urllib.parse import quote

from embedding_backend.base.errors import Error
from serving.protocol import access


def model_route(model: str, action: str = "") -> str:
    """Return the path of a model's route, such as /v2/models/NAME/ready."""
    return f"/v2/models/{quote(model, safe='')}/{action}".removesuffix("/")


def call(
    address: str,
    route: str,
    body: str | bytes | None = None,
    *,
    timeout: float,
    headers: Mapping[str, str] | None = None,
) -> bytes:
    """GET a route, or POST `body` to it with any API key. Any status but 200 is an error."""
    key = None if body is None else access.read_key(access.API_KEY)
    headers = {**(headers or {}), **access.key_headers(access.API_HEADER, key, "http")}
    try:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=timeout)) as connection:
            connection.request("GET" if body is None else "POST", route, body, headers)
            reply = connection.getresponse()
            content = reply.read()
    except (OSError, http.client.HTTPException) as error:
        raise Error(f"no answer from {address}{route}: {error}") from error
    if reply.status != 200:
        detail = content.decode(errors="replace")[:500] or reply.reason
        raise Error(f"{address}{route} answered {reply.status}: {detail}")
    return content
