"""Parsers and schemas for files that users or remotes supply. No I/O."""
