"""The reranker's features. Each group is one module, with its fit, kernel and attribution."""
