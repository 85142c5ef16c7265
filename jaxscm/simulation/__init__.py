"""Real on-line SGD. It imports nothing from `averages`, so that each can check the other."""
