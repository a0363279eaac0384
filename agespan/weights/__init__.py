"""Resolve model sources to verified local files, and download them where necessary."""
