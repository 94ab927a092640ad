"""Request, endpoint, GID, path; and the one place where fabric events become invalidations."""
