import select


def readable(sockets):
    """Those that are, now. select() cannot take the high descriptors of a long test run."""
    poll = select.poll()
    for each in sockets:
        poll.register(each, select.POLLIN)
    return poll.poll(0)
