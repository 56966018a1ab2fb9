"""Describes a launch as a value. This layer uses no network, engine, clock or environment."""
