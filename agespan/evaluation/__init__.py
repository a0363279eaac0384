"""Compute verification error rates and image metrics, and detect identity leakage."""
