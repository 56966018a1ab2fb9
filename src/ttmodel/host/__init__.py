"""Observes this machine without changing it: accelerators, the processes that use them, ports and disks."""
