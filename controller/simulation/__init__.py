"""The real engine on a virtual clock, in a modelled cluster."""
