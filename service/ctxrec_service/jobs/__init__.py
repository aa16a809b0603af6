"""The durable job queue and its workers.

It imports no resource: each registers its own job types.
"""
