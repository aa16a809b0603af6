"""Running the service: the embedded PostgreSQL, the process supervisor and the demo."""
