"""Evaluations of model configs on a dataset, run as jobs."""
