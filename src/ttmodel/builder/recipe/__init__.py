"""Reads and checks `tt-model.yaml`."""
