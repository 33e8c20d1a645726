"""Slim frozen records and their decoders. No I/O."""
