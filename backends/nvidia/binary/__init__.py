"""A kernel's counts without counters: from its binary, evaluated on the arguments of one launch."""
