"""One reconciler for each kind of scope. It plans, makes a write, and takes in its outcome."""
