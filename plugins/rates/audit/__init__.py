"""Judges decisions from any source against rules in the rate language, at one time or period by period."""
