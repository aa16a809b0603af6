"""The entry point of the supervisor's children: `api SOCKET_DESCRIPTOR` or `worker`."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import time

from ctxrec_service.monitoring.heartbeat import start_heartbeat
from ctxrec_service.monitoring.logs import configure_logging
from ctxrec_service.server.supervisor import STOP_TIMEOUT_SECONDS

DRAIN_SECONDS = 20
# Longer than the idle time of common load balancers, which would otherwise reuse a closing socket.
KEEP_ALIVE_SECONDS = 75


def run_api(descriptor: int) -> None:
    import uvicorn
    import uvloop

    loop_factory = start_heartbeat(uvloop.new_event_loop)

    from ctxrec_service.app import create_app
    from ctxrec_service.http.protocol import LimitedProtocol
    from ctxrec_service.settings import Settings

    config = uvicorn.Config(
        create_app(Settings()),
        http=LimitedProtocol,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    # A full collection over the imported libraries' objects stalls every request in flight.
    gc.freeze()
    sockets = [socket.socket(fileno=descriptor)]
    asyncio.run(uvicorn.Server(config).serve(sockets), loop_factory=loop_factory)


def run_job_worker() -> None:
    loop_factory = start_heartbeat(asyncio.new_event_loop)

    from ctxrec_service import tasks  # noqa: F401 (registers the job types)
    from ctxrec_service.jobs.worker import run_worker
    from ctxrec_service.models.artifact_cache import prune_cache_periodically
    from ctxrec_service.settings import Settings

    run_worker(Settings(), loop_factory, prune_cache_periodically)


def _stop_with_supervisor() -> None:
    """Stops this process at EOF on stdin, which the supervisor holds open until it exits."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_TIMEOUT_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    configure_logging()
    if sys.argv[1] == "api":
        run_api(int(sys.argv[2]))
    else:
        run_job_worker()
