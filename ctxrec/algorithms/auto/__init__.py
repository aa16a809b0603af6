"""`auto`: a two-stage recommender, with k-NN candidate generation and a trained reranker."""
