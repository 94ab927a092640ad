"""What path lookups and address lookups share: errors, terms, lookups under way, and the context of a port."""
