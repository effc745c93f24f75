"""Commands against a baseline command: their runs, their output and their steps."""
