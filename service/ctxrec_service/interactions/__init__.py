"""Posting, listing and deleting events."""
