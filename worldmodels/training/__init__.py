"""The one training loop, and what it needs: examples, an optimiser, a schedule and checkpoints."""
