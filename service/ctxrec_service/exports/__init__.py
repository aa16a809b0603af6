"""Streaming download of a dataset's events and user attributes."""
