"""acmd beside stock ibacm, on the lab and on the simulated subnet. docs/engineering/performance.md has the methods."""
