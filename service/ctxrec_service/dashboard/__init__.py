"""The web dashboard: server-rendered pages backed by the HTTP API."""
