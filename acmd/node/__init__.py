"""What this machine has: adapter, port, active port, endpoint; and which endpoint a question starts from."""
