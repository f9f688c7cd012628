"""The emulated driver's graphs. A node is the work that the same call would put on a stream."""

import ctypes
import functools
import struct
from collections.abc import Callable

from ptxwheel.devices.cpu.host_driver.handles import has_no_effect, new_handle, require, takes
from ptxwheel.devices.cpu.host_driver.kernels import Kernels
from ptxwheel.devices.cpu.host_driver.memory import Memory
from ptxwheel.devices.cpu.host_driver.streams import Graph, Streams
from ptxwheel.devices.host_code import put


def _read(layout: str, address: int) -> tuple[int, ...]:
    require(address, "the node's parameters are null")
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


class Graphs:
    def __init__(self, streams: Streams, memory: Memory, kernels: Kernels) -> None:
        self._streams, self._memory, self._kernels, self._graphs = streams, memory, kernels, streams.graphs

    def _add(self, node: int, graph: int, enqueue: Callable[[int], None]) -> None:
        self._graphs[graph].nodes[handle := new_handle()] = self._streams.recorded(enqueue)
        put(node, handle, 8)

    def _launch(self, parameters: int, stream: int) -> None:
        *launch, arguments, extra = _read("P7IPP", parameters)
        self._kernels.cuLaunchKernel(*launch, stream, arguments, extra)

    cuGraphUpload = has_no_effect

    @takes("p")
    def cuGraphCreate(self, graph: int) -> None:
        put(graph, self._graphs.add(Graph()), 8)

    @takes("pp")
    def cuGraphAddEmptyNode(self, node: int, graph: int) -> None:
        self._add(node, graph, lambda stream: None)

    @takes("ppppp")
    def cuGraphAddKernelNode(self, node: int, graph: int, after: int, count: int, parameters: int) -> None:
        self._add(node, graph, functools.partial(self._launch, parameters))

    @takes("ppppp")
    def cuGraphAddMemcpyNode(self, node: int, graph: int, after: int, count: int, box: int) -> None:
        self._add(node, graph, functools.partial(self._memory.cuMemcpy3DAsync, box))

    @takes("ppppp")
    def cuGraphAddMemsetNode(self, node: int, graph: int, after: int, count: int, parameters: int) -> None:
        to, pitch, value, size, width, height = _read("QNIINN", parameters)
        require(size in (1, 2, 4), "an element has 1, 2 or 4 bytes")
        element = value.to_bytes(4, "little")[:size]
        self._add(node, graph, functools.partial(self._memory.fill, to, pitch, element, width, height))

    @takes("ppppp")
    def cuGraphAddHostNode(self, node: int, graph: int, after: int, count: int, parameters: int) -> None:
        function, data = _read("PP", parameters)
        self._add(node, graph, lambda stream: self._streams.cuLaunchHostFunc(stream, function, data))

    @takes("ppp")
    def cuGraphExecKernelNodeSetParams(self, executable: int, node: int, parameters: int) -> None:
        nodes = self._graphs[executable].nodes
        require(node in nodes, "the graph has no such node")
        nodes[node] = self._streams.recorded(functools.partial(self._launch, parameters))

    @takes("ppp")
    def cuGraphGetNodes(self, graph: int, places: int, count: int) -> None:
        nodes = list(self._graphs[graph].nodes)
        if places:
            (room,) = _read("N", count)
            nodes = nodes[:room]
            ctypes.memmove(places, struct.pack(f"{len(nodes)}N", *nodes).ljust(8 * room, b"\0"), 8 * room)
        put(count, len(nodes), 8)

    @takes("pp")
    def cuGraphClone(self, clone: int, graph: int) -> None:
        put(clone, self._graphs.add(Graph(dict(self._graphs[graph].nodes))), 8)

    cuGraphInstantiateWithFlags = cuGraphClone

    @takes("ppp")
    def cuGraphExecUpdate(self, executable: int, graph: int, result: int) -> None:
        """It takes any graph, where a GPU's driver wants one of the same shape."""
        self._graphs[executable].nodes = dict(self._graphs[graph].nodes)
        put(result, 0, 24)

    @takes("pp")
    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        for work in list(self._graphs[executable].nodes.values()):
            self._streams.enqueue(stream, work)

    @takes("p")
    def cuGraphDestroy(self, graph: int) -> None:
        self._graphs.remove(graph)

    cuGraphExecDestroy = cuGraphDestroy
