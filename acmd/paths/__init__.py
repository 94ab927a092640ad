"""One port's paths: the cache, queries, tables, sharing and confirmation."""
