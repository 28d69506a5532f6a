"""The interfaces, and what connects them: dispatch, the registry, configuration and errors."""
