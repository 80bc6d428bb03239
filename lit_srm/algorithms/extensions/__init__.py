"""The built-in extensions. Each combines with any `QLearner`."""
