"""Torch modules, and losses as pure functions. Nothing here sees a space."""
