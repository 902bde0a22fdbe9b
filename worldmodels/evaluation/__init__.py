"""How wrong a model is, and pictures of it."""
