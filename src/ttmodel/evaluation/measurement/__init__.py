"""Measures a running server: sweeps, checks and evidence."""
