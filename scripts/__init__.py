"""Scripts that generate the binary files in this repository."""
