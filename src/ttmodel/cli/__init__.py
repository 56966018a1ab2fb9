"""Parses a command, calls one workflow and shows the result. This is the only layer that prints."""
