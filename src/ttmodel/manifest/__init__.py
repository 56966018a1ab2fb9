"""Manifests, package versions and their attachments. This layer uses no network, engine, clock or environment."""
