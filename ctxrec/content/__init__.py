"""Item content as vectors: terms from text and labels, and user-supplied embeddings."""
