"""The supervisor kills a child whose event loop is blocked, and no other."""

import signal
import time

import pytest

from ctxrec_service.server import supervisor

CHILD_SCRIPT = """
import asyncio, sys, time
from ctxrec_service.monitoring.heartbeat import start_heartbeat

loop_factory = start_heartbeat(asyncio.new_event_loop)
mode = sys.argv[1]

async def main():
    if mode == "blocked":
        time.sleep(60)
    if mode == "compiling":
        import numba
        from numba.core import event

        class SlowCompilation(event.Listener):
            def on_start(self, _): time.sleep(4)
            def on_end(self, _): pass

        event.register("numba:compile", SlowCompilation())
        numba.njit(lambda: 1)()
    if mode == "awaiting":
        await asyncio.sleep(4)

if mode == "compiling":
    import numba
    numba.njit(lambda: 0)()
if mode == "starting":
    time.sleep(4)
asyncio.run(main(), loop_factory=loop_factory)
"""


@pytest.fixture
def children(monkeypatch):
    monkeypatch.setattr(supervisor, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    started = {
        mode: supervisor.start_monitored_child(mode, ["-c", CHILD_SCRIPT, mode], {})
        for mode in ("blocked", "stopped", "compiling", "awaiting", "starting")
    }
    yield started
    for child in started.values():
        child.process.kill()
        child.process.communicate()


def test_only_unresponsive_children_are_killed(children):
    children["stopped"].process.send_signal(signal.SIGSTOP)
    deadline = time.monotonic() + 50
    while any(child.process.poll() is None for child in children.values()):
        assert time.monotonic() < deadline
        time.sleep(supervisor.POLL_SECONDS)
        for child in children.values():
            child.kill_if_unresponsive()

    assert {mode: child.process.returncode for mode, child in children.items()} == {
        "blocked": -signal.SIGKILL,
        "stopped": -signal.SIGKILL,
        "compiling": 0,
        "awaiting": 0,
        "starting": 0,
    }
    children["blocked"].process.stdin.close()
    children["blocked"].restart_if_exited()
    assert children["blocked"].process.poll() is None
