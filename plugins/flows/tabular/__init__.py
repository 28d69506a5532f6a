"""A density model for tables with numeric and discrete columns."""
