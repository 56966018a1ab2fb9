"""Starts, observes and stops model servers."""
