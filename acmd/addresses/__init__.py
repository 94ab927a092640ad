"""One endpoint's addresses: the hosts file, neighbours, peers and service records."""
