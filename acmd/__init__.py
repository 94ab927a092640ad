"""InfiniBand address and path resolver: a drop-in replacement for ibacm."""

__version__ = "0.4.0"
