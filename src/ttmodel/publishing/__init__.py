"""Copies packages to the Hub, registries and archives, and loads archives."""
