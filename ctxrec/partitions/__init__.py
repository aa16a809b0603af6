"""Runs tasks over partitions that are held in memory, on local disk or on a Dask cluster."""
