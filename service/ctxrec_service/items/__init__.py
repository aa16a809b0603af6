"""The item catalogue: titles, categories, attributes and availability."""
