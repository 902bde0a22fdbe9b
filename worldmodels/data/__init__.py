"""Transitions, and the ways to get, store and load them."""
