"""The options, declared once, and readers for ibacm's files. A bad line is reported and skipped."""
