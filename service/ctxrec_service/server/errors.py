"""The error that `ctxrec serve`, `worker` and `migrate` print without a traceback."""


class StartupError(Exception):
    """The service cannot start. The message tells the operator why."""
