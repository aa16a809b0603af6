"""The recommendation algorithms. Each subclasses `base.Algorithm` and is listed in `registry`."""
