"""Runs the migrations on the connection that `ctxrec_service.db.migrate` passes in."""

from alembic import context

# A separate version table, since the database may be shared with another Alembic project.
context.configure(
    connection=context.config.attributes["connection"], version_table="ctxrec_schema_version"
)
with context.begin_transaction():
    context.run_migrations()
