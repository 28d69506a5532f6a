"""What a report says of a constrained classifier."""
