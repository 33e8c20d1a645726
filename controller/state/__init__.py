"""What we know: the cluster's indexes, our unconfirmed writes, and the history. No I/O."""
