"""Numba kernels over plain arrays. They take no ids and no configs."""
