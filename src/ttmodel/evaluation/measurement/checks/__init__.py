"""The checks that `qualify` runs. A check returns a description of its result, or raises `CheckFailedError`."""
