"""Print the result of each command as text."""
