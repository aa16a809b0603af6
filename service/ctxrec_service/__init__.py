"""The ctxrec service: HTTP API, storage, job workers and commands."""
