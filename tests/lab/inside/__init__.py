"""Programs that the tests run on a lab host."""
