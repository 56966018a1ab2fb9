"""Turns a plain model, a host and a runtime into an ordinary manifest."""
