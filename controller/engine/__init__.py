"""The whole control loop, with no I/O and no clock: `apply`, `step`, `record`, `next_wake`."""
