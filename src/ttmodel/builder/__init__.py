"""Turns a recipe into the files of a package."""
