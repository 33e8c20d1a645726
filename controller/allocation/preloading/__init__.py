"""Preloading: the spares that each model should have, and where and when to load the next."""
