"""Scores for items and users that have few or no events."""
