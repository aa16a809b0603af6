"""Serving: the top n items for a user, at a time and in a context."""
