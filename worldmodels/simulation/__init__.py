"""The batched stepper and its three faces: Env, VectorEnv and SB3 VecEnv."""
