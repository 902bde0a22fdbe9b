"""The model families, their networks and losses, and the one training loop."""
