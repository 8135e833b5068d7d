"""Handing runs over when uvicorn shuts down.

ASGI tells an application of a shutdown only after the last connection has closed, and has no way to
drop a connection: middleware may end the body for it, and a stalled reader keeps it open. So this
file, alone, looks into uvicorn.
"""

import asyncio
import signal
import threading
from typing import Any

from starlette.types import Scope

from ._feed import Feed

_POLL_SECONDS = 0.1

_feeds: dict[asyncio.Task[None], Feed] = {}
_requests: dict[asyncio.Task[None], Scope] = {}
_watcher: asyncio.Task[None] | None = None


def hand_over_at_shutdown(feed: Feed, sending: asyncio.Task[None], scope: Scope) -> None:
    """Then close the run if it is at work, and drop the connection if `sending` is."""
    global _watcher
    if not (server := _uvicorn()):
        return
    _feeds[feed.task], _requests[sending] = feed, scope
    feed.task.add_done_callback(_feeds.pop)
    sending.add_done_callback(_requests.pop)
    if _watcher is None or _watcher.done():
        _watcher = asyncio.create_task(_watch(server), name="rillet-shutdown")
        server.server_state.tasks.add(_watcher)  # the process lives until these are done
        _watcher.add_done_callback(server.server_state.tasks.discard)


def _uvicorn() -> Any:
    """The server, one of whose methods handles the signals."""
    if threading.current_thread() is not threading.main_thread():
        return None
    handlers = map(signal.getsignal, (signal.SIGTERM, signal.SIGINT))
    owners = (getattr(handler, "__self__", None) for handler in handlers)
    return next((owner for owner in owners if hasattr(owner, "server_state")), None)


async def _watch(server: Any) -> None:
    while _feeds or _requests:
        # While it still listens, a browser that is dropped could come straight back.
        if server.should_exit and not any(listener.is_serving() for listener in server.servers):
            for feed in _feeds.values():
                feed.hand_over()
            # Middleware may have copied a scope, but not the values in it.
            ours = {id(scope["asgi"]) for scope in _requests.values()}
            for connection in [*server.server_state.connections]:
                if id((getattr(connection, "scope", None) or {}).get("asgi")) in ours:
                    connection.transport.abort()
        await asyncio.sleep(_POLL_SECONDS)
