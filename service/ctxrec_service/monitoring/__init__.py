"""Logging, Prometheus metrics, request ids and process heartbeats."""
