"""Photo collections, splits and the stored formats of a dataset. No module here imports torch."""
