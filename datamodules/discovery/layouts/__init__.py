"""Published layouts. Each is a template of sources, with a test for recognising it."""
