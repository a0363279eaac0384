"""Present results: terminal output, HTML pages and dataset cards."""
