"""Utilities that every other package may import: errors, hashing, progress, signals, settings and storage."""
