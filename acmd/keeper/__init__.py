"""The keeper: a small process that holds programs' connections open, so that they outlive the daemon.

It runs beside the daemon on every node, so it imports little: not trio, logging, typing or dataclasses.
"""
