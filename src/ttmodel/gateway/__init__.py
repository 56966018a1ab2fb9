"""The HTTP front of a stack."""
