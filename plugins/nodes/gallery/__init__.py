"""Ready-made nodes, each with an algorithm of its own."""
