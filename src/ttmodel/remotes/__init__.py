"""The locations of packages outside this machine's store. Each is a source and a destination."""
