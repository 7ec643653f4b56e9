"""Keeps other sites' pages out of a server that listens on loopback, which any page in a browser can address.

CORS headers stop neither a form's POST, nor a WebSocket, nor a site that points its name at 127.0.0.1.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any

App = Callable[[Any, Any, Any], Awaitable[None]]
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
HOST_HEADER = re.compile(r"(.*?)(:\d+)?", re.DOTALL)
REFUSAL = b"This server answers only its own pages, at 127.0.0.1 or localhost.\n"


def is_own(headers: dict[str, str]) -> bool:
    """Any port will do, since a tunnel may change it, but a page must come from the one that it calls."""
    name, port = HOST_HEADER.fullmatch(headers.get("host", "").lower()).groups("")  # type: ignore[union-attr]
    if name not in LOOPBACK_NAMES:
        return False
    if "origin" in headers:
        return headers["origin"] in [f"http://{own}{port}" for own in LOOPBACK_NAMES]
    # A script, image or frame names no origin. Only a link may lead here from elsewhere.
    from_elsewhere = headers.get("sec-fetch-site") in ("same-site", "cross-site")
    return not from_elsewhere or headers.get("sec-fetch-dest") == "document"


def for_own_pages(app: App) -> App:
    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope.get("headers", ())}
        if scope["type"] == "lifespan" or is_own(headers):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"text/plain")]})
            await send({"type": "http.response.body", "body": REFUSAL})

    return guarded
