"""Decides when each scope is planned, and when its write may be sent."""
