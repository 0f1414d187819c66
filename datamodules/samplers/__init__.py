"""Which samples form which step, at what size. No I/O."""
