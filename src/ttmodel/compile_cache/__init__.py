"""Compile caches: preparing, publishing and shipping them."""
