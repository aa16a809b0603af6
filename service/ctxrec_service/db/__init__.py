"""PostgreSQL access shared by every resource: connections, tables, pagination and migrations."""
