"""The process, its threads and its log, systemd, and the identity of clients."""
