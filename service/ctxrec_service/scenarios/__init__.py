"""Scenarios: named placements, each a kind of list and its rules."""
