"""Bytes to frozen values and back. Nothing here does I/O or reads a clock."""
