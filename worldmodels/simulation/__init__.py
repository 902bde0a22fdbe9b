"""The three faces of the rollout: Env, VectorEnv and SB3 VecEnv."""
