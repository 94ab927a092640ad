"""Text from clients, peers and files, made safe to show."""


def printable(text: str) -> str:
    """Control characters become escapes, so that text cannot forge a log line or drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
