"""One module for each verb. Its `command` is a function, or a group of subcommands."""
