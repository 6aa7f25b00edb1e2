"""Notices HTTP clients that disconnect while their requests wait."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from fastinfer.serve.status import Code, Refusal

T = TypeVar("T")

_WATCH_AFTER_SECONDS = 0.05  # to watch a connection costs more than a timer, and most waits are shorter


async def while_connected(protocol: Any, work: Awaitable[T], task: asyncio.Task[Any]) -> T:
    """Awaits `work` in `task`, which is the current one, and cancels it if the client goes."""
    loop, has_gone = task.get_loop(), False
    watch: asyncio.TimerHandle | asyncio.Task[None]

    async def cancel_on_disconnect() -> None:
        nonlocal has_gone
        await protocol.client_disconnect()
        has_gone = True
        task.cancel()

    def begin() -> None:
        nonlocal watch
        watch = loop.create_task(cancel_on_disconnect())

    watch = loop.call_later(_WATCH_AFTER_SECONDS, begin)
    try:
        return await work
    except asyncio.CancelledError:
        if has_gone:
            raise Refusal(Code.CANCELLED, "the client has gone") from None
        raise
    finally:
        watch.cancel()
