"""Plan and schedule a build. The driver loads no generator."""
