"""usage: crowd.py COUNT ADDRESS

Holds COUNT raw connections to a unix path or a local TCP port. Each line of input is answered with one of JSON:
    send HEX     writes these bytes to every connection
    receive      reads once from each, and gives the distinct results
    flood HEX    keeps each busy with this path request: half as it is, half for ever new GIDs that no port has
"""

import itertools
import json
import select
import socket
import sys

DGID_END = 48


def connect(address):
    if address.isdigit():
        return socket.create_connection(("127.0.0.1", int(address)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def receive(connection):
    try:
        return connection.recv(592).hex()
    except ConnectionResetError:
        return ""


def flood(connections, request):
    unknown = itertools.cycle(range(0x1000, 0x10000))
    ready = connections
    while True:
        for connection in ready:
            if connection.fileno() % 2:
                connection.send(request)
            else:
                connection.send(request[: DGID_END - 2] + next(unknown).to_bytes(2, "big") + request[DGID_END:])
        ready = select.select(connections, [], [])[0]
        for connection in ready:
            connection.recv(592)


def main():
    connections = [connect(sys.argv[2]) for _ in range(int(sys.argv[1]))]
    for line in sys.stdin:
        command, _, argument = line.strip().partition(" ")
        if command == "send":
            for connection in connections:
                connection.sendall(bytes.fromhex(argument))
        results = {receive(connection) for connection in connections} if command == "receive" else ()
        print(json.dumps(sorted(results)), flush=True)
        if command == "flood":
            flood(connections, bytes.fromhex(argument))


main()
