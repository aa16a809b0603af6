"""Parsers that convert a column of cells to strings, numbers, times or categories."""
