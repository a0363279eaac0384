"""The perception study: questions for human respondents, and the scoring of their answers."""
