"""User attributes, merging users, and erasing users and context keys."""
