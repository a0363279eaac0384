"""Narrow, random-weight replicas of the default models, and a loopback server that serves them."""
