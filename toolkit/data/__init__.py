"""Rows of data: checked, aligned, weighted, split, hashed and streamed."""
