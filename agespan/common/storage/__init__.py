"""Local and remote paths, atomic writes, leases and journals."""
