"""Conversations with the SA and with peers, over the channels that a host provides."""
