"""The `/jobs` routes. They are separate from the queue, which imports no resource."""
