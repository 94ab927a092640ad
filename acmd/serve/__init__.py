"""The doors: ACM clients, the kernel, the control socket and metrics."""
