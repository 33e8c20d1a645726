"""Indexes and decisions. No I/O: the time is always an argument."""
