"""Robust estimation: means and least squares that resist outliers."""
