"""The frameworks. No other part of Karush imports one."""
