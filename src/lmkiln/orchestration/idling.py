"""Lets the Prefect server sleep. Its queue of chores takes time from training, and has no settings for that."""

import asyncio
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any

SECONDS_BETWEEN_LOOKS = 2
SECONDS_BETWEEN_MESSAGES = 1


def calm_prefect() -> None:
    background_workers: Any = import_module("prefect.server.api.background_workers")
    server: Any = import_module("prefect.server.api.server")
    pause = timedelta(seconds=SECONDS_BETWEEN_LOOKS)
    background_workers.Worker = partial(
        background_workers.Worker, minimum_check_interval=pause, scheduling_resolution=pause
    )
    server.Docket = partial(server.Docket, heartbeat_interval=timedelta(minutes=1))
    _calm_listeners()


def _calm_listeners() -> None:
    """Two wait for a chore to be cancelled, and each wakes a thread ten times a second to do so."""
    subscription: Any = import_module("burner_redis").PubSub
    get_message = subscription.get_message

    async def get_or_sleep(self: Any, ignore_subscribe_messages: bool = False, timeout: float | None = 0.0) -> Any:
        message = await get_message(self, ignore_subscribe_messages, timeout and 0.0)
        if timeout and not message:
            await asyncio.sleep(SECONDS_BETWEEN_MESSAGES)
        return message

    subscription.get_message = get_or_sleep
