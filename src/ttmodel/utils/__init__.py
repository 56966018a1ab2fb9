"""Helpers that know nothing of packages or servers."""
