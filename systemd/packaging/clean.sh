find /usr/lib/acmd -name __pycache__ -prune -exec rm -rf {} +
