"""Turns a fit's snapshots into one classifier."""
