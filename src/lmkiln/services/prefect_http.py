"""Plain requests to the Prefect server, for commands that should not wait a second for its import."""

import base64
import logging
import os
import uuid
from datetime import UTC, datetime
from typing import Any

import httpx

from lmkiln.services.addresses import prefect_api, prefect_is_external
from lmkiln.services.prefect_server import PREFECT

log = logging.getLogger(__name__)


def has_server() -> bool:
    return bool(prefect_is_external() or PREFECT.process)


def prefect_client() -> httpx.Client:
    login, key = os.environ.get("PREFECT_API_AUTH_STRING"), os.environ.get("PREFECT_API_KEY")
    proof = f"Basic {base64.b64encode(login.encode()).decode()}" if login else key and f"Bearer {key}"
    headers = {"Authorization": proof} if proof else {}
    return httpx.Client(base_url=prefect_api(), headers=headers, trust_env=prefect_is_external(), timeout=30)


def model_event(name: str, outcome: str, version: int, reason: str, url: str) -> dict[str, Any]:
    return {
        "event": f"lmkiln.model.{outcome}",
        "resource": {"prefect.resource.id": f"lmkiln.model.{name}", "prefect.resource.name": name},
        "payload": {"version": version, "reason": reason, "url": url},
    }


def send_event(event: dict[str, Any]) -> None:
    """From outside a flow. With no server there is no automation to hear it."""
    if not has_server():
        return
    stamp = {"id": str(uuid.uuid4()), "occurred": datetime.now(UTC).isoformat()}
    try:
        with prefect_client() as client:
            client.post("/events", json=[event | stamp]).raise_for_status()
    except httpx.HTTPError as error:
        log.warning("Prefect did not take the event %s (%s).", event["event"], type(error).__name__)
