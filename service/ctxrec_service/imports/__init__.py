"""File uploads, and the jobs that import them."""
