"""Schedule and retry jobs and training loops on Ray. No other package imports Ray."""
