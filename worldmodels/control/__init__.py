"""Planning and training agents in a model."""
