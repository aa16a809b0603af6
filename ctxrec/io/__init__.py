"""Reads event and item files, for the library, the CLI and the service."""
