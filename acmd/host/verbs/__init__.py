"""Adapters, through libibverbs, pyverbs and libibumad."""
