"""`doctor` and `verify`: find the problems of this host and of packages, and suggest fixes."""
