"""Resolves, installs, inspects and removes packages."""
