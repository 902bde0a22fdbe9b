"""Spaces to and from the two layouts that networks see, fitted to the data."""
