"""What selectors and post-processors share."""
