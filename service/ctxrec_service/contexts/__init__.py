"""The similarity between the values of a context factor, and each value's typical items."""
