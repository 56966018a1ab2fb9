"""The one copy that moves every file, and the one HTTP client."""
