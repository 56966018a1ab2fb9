"""`bench` and `qualify`, and the results that they record."""
