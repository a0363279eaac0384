"""Stable Diffusion 1.x components that the backends share."""
