"""What the control socket's commands do. Each checks its arguments, and hands them to whoever does the work."""
