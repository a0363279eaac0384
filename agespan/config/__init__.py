"""Recipes: the schema, presets and variants. Imports no torch."""
