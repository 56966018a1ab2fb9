"""Three ways to show the same events. All of them write to stderr."""
