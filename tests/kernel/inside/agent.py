"""usage: agent.py SERIAL_PORT

Runs commands for the tests, one JSON line each way. Every timeout is by the guest's clock.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import tty

programs = {}
unheard = {}


def start(command):
    process = subprocess.Popen(
        ["sh", "-ec", command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
    )
    programs[process.pid] = process
    unheard[process.pid] = b""
    return process.pid


def tell(pid, line):
    with contextlib.suppress(BrokenPipeError):  # hear() reports how it ended
        programs[pid].stdin.write(f"{line}\n".encode())


def hear(pid, timeout_s):
    process = programs[pid]
    while b"\n" not in unheard[pid]:
        if not select.select([process.stdout], [], [], timeout_s)[0]:
            return {"silent": True}
        if not (output := process.stdout.read(1 << 16)):
            return {"status": process.wait()}
        unheard[pid] += output
    line, _, unheard[pid] = unheard[pid].partition(b"\n")
    return {"line": line.decode()}


def stop(pid):
    with programs.pop(pid) as process:
        if process.poll() is None:
            os.killpg(pid, signal.SIGKILL)


def run(command, timeout_s):
    # No pipe, and no wait after the kill: a command may be stuck in the kernel.
    with open(os.memfd_create("output"), errors="replace") as output:
        process = subprocess.Popen(["sh", "-ec", command], stdout=output, stderr=output, start_new_session=True)
        ended = os.pidfd_open(process.pid)
        status = process.wait() if select.select([ended], [], [], timeout_s)[0] else "a timeout"
        os.close(ended)
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return {"status": status, "output": output.read()}


def exchange(path, line):
    """All that a unix socket's server says in reply to one line."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        try:
            connection.connect(path)
            connection.sendall(f"{line}\n".encode())
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile().read()
        except OSError as error:
            return json.dumps({"error": str(error)})


def clock(sleep_s):
    time.sleep(sleep_s)
    return time.monotonic()


def main():
    operations = {operation.__name__: operation for operation in (start, tell, hear, stop, run, exchange, clock)}
    port = os.open(sys.argv[1], os.O_RDWR | os.O_NOCTTY)
    tty.setraw(port)
    with open(port) as requests, open(os.dup(port), "w") as replies:
        print(json.dumps("ready"), file=replies, flush=True)
        for line in requests:
            name, *arguments = json.loads(line)
            print(json.dumps(operations[name](*arguments)), file=replies, flush=True)


main()
