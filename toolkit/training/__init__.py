"""The one training loop, and what feeds and records it."""
