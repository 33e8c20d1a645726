"""Preloading: how many spares each model should have, and where to load the next one."""
