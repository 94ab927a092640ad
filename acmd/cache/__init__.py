"""What acmd remembers, and for how long. Nothing here awaits, does I/O or reads a clock."""
