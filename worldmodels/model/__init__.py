"""A fitted model: its dynamics, where it has data, and the one rollout."""
