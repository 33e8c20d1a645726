"""Plans each key's writes, and paces rollouts. No I/O, and the time is always an argument."""
