"""The `/health` and `/metrics` routes."""
