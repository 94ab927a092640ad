"""acmctl. It needs only the formats, so it starts without trio."""
