"""Rules that turn candidates into weights."""
