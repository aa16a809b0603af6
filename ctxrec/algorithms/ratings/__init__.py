"""k-NN on explicit ratings, biased towards recent ones (Campos et al., 2010)."""
