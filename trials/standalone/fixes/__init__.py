"""What try_fixes runs on the GPU's machine: a conductor, and a hook inside each run of the user's program."""
