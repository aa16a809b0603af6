"""The `ctxrec` command-line interface: one module of commands per API resource."""
