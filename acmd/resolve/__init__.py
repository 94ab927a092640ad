"""The one front door, for programs and for operators: resolve a question; flush, warm, verify, list, statistics."""
