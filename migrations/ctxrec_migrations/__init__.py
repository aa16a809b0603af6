"""Alembic migrations. `ctxrec migrate` applies them."""
