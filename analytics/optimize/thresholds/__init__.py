"""The policy space of a score policy's boundaries."""
