"""The private state from which a build resumes."""
