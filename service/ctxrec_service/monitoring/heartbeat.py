"""The heartbeat that a child process sends to its supervisor while its event loop runs."""

import asyncio
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

HEARTBEAT_DESCRIPTOR_VARIABLE = "CTXREC_HEARTBEAT_DESCRIPTOR"
HEARTBEAT_INTERVAL_SECONDS = 0.5

type LoopFactory = Callable[[], asyncio.AbstractEventLoop]


def start_heartbeat(create_loop: LoopFactory) -> LoopFactory:
    """Starts the heartbeat thread, and returns a factory for the main thread's event loop.

    The heartbeat stops while that loop is blocked, unless Numba is compiling on it. Start-up
    before the loop exists, and tasks that await the database, do not stop it.
    """
    descriptor = int(os.environ.pop(HEARTBEAT_DESCRIPTOR_VARIABLE))
    loop: asyncio.AbstractEventLoop | None = None
    loop_responded = threading.Event()

    def create_monitored_loop() -> asyncio.AbstractEventLoop:
        nonlocal loop
        loop = create_loop()
        loop_responded.set()
        return loop

    def send_heartbeats() -> None:
        # The pipe closes with the supervisor (OSError), and the loop at exit (RuntimeError).
        with suppress(OSError, RuntimeError):
            while True:
                if loop is None or loop_responded.is_set() or _is_main_thread_compiling():
                    os.write(descriptor, b".")
                if loop is not None and loop_responded.is_set():
                    loop_responded.clear()
                    loop.call_soon_threadsafe(loop_responded.set)
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)

    threading.Thread(target=send_heartbeats, name="heartbeat", daemon=True).start()
    return create_monitored_loop


def _is_main_thread_compiling() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and any(
        caller.f_globals.get("__name__") == "numba.core.dispatcher"
        for caller, _ in traceback.walk_stack(frame)
    )
