"""`acmd --watch`, which shows what acmd would save on a node that does not run it yet."""
