"""The running controller: everything that waits, writes, logs or measures."""
