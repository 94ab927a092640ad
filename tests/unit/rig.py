"""A whole daemon on the simulated subnet, with its real sockets in a temporary directory."""

import json
from contextlib import ExitStack
from functools import partial

import trio

from acmd.admin.caches import Caches
from acmd.admin.explain import Tracer
from acmd.admin.targets import Targets
from acmd.config.settings import Files
from acmd.daemon import Daemon, Resources
from acmd.host.os.askers import DAEMON, KERNEL
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Caller, Terms
from acmd.node.inquiry import Inquiry
from acmd.serve.listeners import open_listeners
from acmd.sim.model import node_gid, node_ip
from acmd.wire import acm
from acmd.wire.control.protocol import encode_line
from acmd.wire.path import PathRecord
from acmd.wire.question import Question
from acmd.wire.sa import Attribute, Method


def by_gid(number, **more):
    return Question(dgid=node_gid(number), **more)


def by_ip(number, **more):
    return Question(dest=node_ip(number), **more)


def ip_request(number, flags=0, **header):
    return acm.encode_message(acm.RESOLVE, acm.address_entry(acm.DEST | flags, node_ip(number)), **header)


def path_request(flags=0, **fields):
    return acm.encode_message(acm.RESOLVE, acm.path_entry(flags, PathRecord(**fields).encode()))


def path_in(reply):
    """None for a refusal."""
    return None if reply[2] else PathRecord.decode(acm.decode_path_reply(reply)[0])


async def launch(rig, numbers, **fields):
    """One rank: it asks for each of these nodes in turn, and checks each answer."""
    for number in numbers:
        assert (await rig.resolve(by_gid(number, **fields))).dlid == rig.lid(number)


async def launch_ranks(rig, numbers, ranks):
    """Each rank begins at another place in the list, and between them they ask for all."""
    share = -(-len(numbers) // ranks)
    await gather(*(partial(launch, rig, numbers[at : at + share]) for at in range(0, len(numbers), share)))


async def gather(*calls):
    """Run argument-less async functions at once, and return their results in order."""
    results = [None] * len(calls)

    async def run(index):
        results[index] = await calls[index]()

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(run, index)
    return results


class Stopwatch:
    def __init__(self):
        self._begun = trio.current_time()

    @property
    def seconds(self):
        return trio.current_time() - self._begun


class Client:
    def __init__(self, stream):
        self.stream, self._buffer = stream, b""

    async def reply(self):
        """Empty if the daemon closed the connection."""
        while len(self._buffer) < 16 or len(self._buffer) < acm.message_length(self._buffer):
            try:
                more = await self.stream.receive_some()
            except trio.BrokenResourceError:
                more = b""
            if not more:
                return b""
            self._buffer += more
        size = acm.message_length(self._buffer)
        reply, self._buffer = self._buffer[:size], self._buffer[size:]
        return reply

    async def ask(self, request):
        await self.stream.send_all(request)
        return await self.reply()


class Rig:
    def __init__(self, stack: ExitStack, folder, subnet, host, files, **resources):
        self.subnet, self.sa, self.host, self.folder, self._stack = subnet, subnet.sa, host, folder, stack
        folder.mkdir(exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text.replace("{dir}", str(folder)))
        on_disk = Files(directory=folder)
        settings = on_disk.read()
        assert not settings.problems
        self.listeners = stack.enter_context(open_listeners(folder, settings.options, [], private=True))
        self.daemon = Daemon(
            host, settings, Resources(self.listeners, on_disk.read_without_hosts, simulated=True, **resources)
        )
        self.stopped = trio.Event()

    async def run(self, task_status):
        await self.daemon.run(task_status)
        self.stopped.set()

    async def resolve(self, question, **terms):
        return PathRecord.decode((await self.daemon.resolver.resolve(Inquiry(question, Terms(**terms)))).path)

    async def attempt(self, question, **terms):
        """The path, or the error."""
        try:
            return await self.resolve(question, **terms)
        except ResolveError as error:
            return error

    async def as_kernel(self, question, *, ipoib=False):
        """The path, or the error on which the kernel would ask the SA itself."""
        return await self.attempt(question, asker=KERNEL, caller=Caller.IPOIB if ipoib else Caller.CONNECTION)

    async def explain(self, question):
        node, network = self.daemon.node, self.host.network
        tracer = Tracer(node, network, self.daemon.resolver, Targets(node, network, Caches(node)))
        return await tracer.explain(question, DAEMON, no_cache=False, try_arp=False)

    @property
    def port_report(self):
        return self.daemon.reporter.status().ports[0]

    @property
    def problems(self):
        return " ".join(problem.text for problem in self.daemon.reporter.problems())

    async def connect(self, name="ibacm-unix.sock"):
        stream = await trio.open_unix_socket(self.folder / name)
        self._stack.callback(stream.socket.close)
        return Client(stream)

    async def control(self, line=None, **request):
        """Every line of the reply."""
        stream, data = (await self.connect("acmd.sock")).stream, b""
        async with stream:
            await stream.send_all(line or encode_line(**request))
            await stream.send_eof()
            while not (data.endswith(b"\n") and {"result", "error"} & json.loads(data.splitlines()[-1]).keys()):
                data += await stream.receive_some()
        return [json.loads(each) for each in data.splitlines()]

    def lid(self, number):
        return self.subnet.ports[number].lid

    @property
    def sa_requests(self):
        return self.sa.requests.total()

    @property
    def path_queries(self):
        return self.sa.requests[Method.GET, Attribute.PATH_RECORD]

    @property
    def tables(self):
        return self.sa.requests[Method.GET_TABLE, Attribute.PATH_RECORD]
