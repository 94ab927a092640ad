"""The programs' side: ACM clients, the kernel, and the link to the keeper."""
