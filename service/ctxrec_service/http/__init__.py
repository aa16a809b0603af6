"""HTTP infrastructure for all resources: routing, limits, permissions and shared schemas."""
