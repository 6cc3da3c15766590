"""The `melapath` command: parse, call, print."""
