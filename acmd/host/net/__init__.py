"""The kernel's network state, and its RDMA netlink socket."""
