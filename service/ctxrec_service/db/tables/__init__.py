"""The SQLAlchemy tables, one module per resource. The migrations must produce exactly these."""
