"""What each constraint costs, and how the objective would change with its bound."""
