"""Stacks: several models behind one gateway, as a file describes them."""
