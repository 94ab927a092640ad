"""An in-memory subnet behind the host's interfaces. It speaks real MAD bytes, on trio's clock."""
