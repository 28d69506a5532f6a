"""The algorithms. They use only what an outside plugin can use."""
