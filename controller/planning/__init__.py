"""What to do: the plan for a key, and the pace of rollouts. The time is always an argument."""
