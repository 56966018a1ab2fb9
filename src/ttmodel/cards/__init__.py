"""Renders the model card and the tables of results."""
