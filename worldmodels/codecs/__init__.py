"""Observations and actions to and from the tensors that networks see, fitted to the data."""
