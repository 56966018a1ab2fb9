"""Talks to Docker or Podman: builds and loads images, runs containers, and reads their logs."""
