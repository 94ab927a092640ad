"""Requests to the SA and echoes to peers, over the channels that a host provides."""
