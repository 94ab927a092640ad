"""One port's paths and tables, one endpoint's addresses; joining and confirming lookups."""
