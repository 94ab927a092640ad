"""The operators' side: commands, reports, doctor, history and metrics."""
