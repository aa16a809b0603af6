"""The PostgreSQL timeouts of each type of process."""

from dataclasses import dataclass, replace

ACQUIRE_SECONDS = 10
# A pool then closes all but one connection, which frees the slots of a small server or a pooler.
IDLE_CONNECTION_SECONDS = 10


@dataclass(frozen=True)
class Timeouts:
    """All values are seconds."""

    connect: float
    # How long the client and its backend may each wait for the other.
    stall: float
    # How long a wait may last while the server responds to no probe.
    outage: float
    # These replace the server's settings in every transaction. 0 means no limit.
    statement: int
    lock: int
    idle_in_transaction: int

    def get_settings(self, server_major_version: int) -> dict[str, str]:
        settings = {
            "statement_timeout": self.statement,
            "lock_timeout": self.lock,
            "idle_in_transaction_session_timeout": self.idle_in_transaction,
        }
        if server_major_version >= 17:
            settings["transaction_timeout"] = 0
        return {name: f"{seconds}s" for name, seconds in settings.items()}

    def format_settings(self, server_major_version: int) -> str:
        settings = self.get_settings(server_major_version)
        return "".join(f"SET LOCAL {name} = '{value}';" for name, value in settings.items())


# API processes and workers.
SERVICE_TIMEOUTS = Timeouts(
    connect=4, stall=1.5, outage=4, statement=600, lock=30, idle_in_transaction=60
)
# A job survives a short outage. Workers terminate the sessions of finished attempts.
JOB_TIMEOUTS = Timeouts(connect=30, stall=4, outage=30, statement=0, lock=0, idle_in_transaction=0)
MIGRATION_TIMEOUTS = replace(JOB_TIMEOUTS, connect=5, idle_in_transaction=300)
