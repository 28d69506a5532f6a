"""The invertible layers of a normalizing flow."""
