"""Interactions in memory: columns, times, context factors, statistics and catalogue items."""
