"""Exports of a server or a stack for Compose, systemd and Kubernetes."""
