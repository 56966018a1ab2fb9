"""Renders a launch for a shell, Compose, systemd or Kubernetes."""
