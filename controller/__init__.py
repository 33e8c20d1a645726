"""The launcher populator."""
