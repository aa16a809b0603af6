"""Authentication and authorization: API keys, the `/keys` routes and CSRF protection."""
