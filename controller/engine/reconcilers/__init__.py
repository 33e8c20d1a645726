"""One reconciler for each kind of scope. Each plans, builds a write, and records its outcome."""
