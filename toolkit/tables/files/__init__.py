"""Reads CSV files, workbooks, Parquet files and folders of them a chunk at a time, and writes rows back."""
