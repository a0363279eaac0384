"""Check a dataset's files against its manifest."""
