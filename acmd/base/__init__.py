"""Containers and task tools that know nothing of InfiniBand."""
