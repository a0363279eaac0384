"""Cartoon faces with a visible age, and tiny models trained on them, so the demo needs no download or real face."""
