"""The control socket's protocol, and the types of its commands and reports."""
