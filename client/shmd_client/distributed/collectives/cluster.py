"""Collectives over several nodes: shared memory within each, and gloo between their leaders.

gloo only moves bytes. The same kernels as on one node do all the arithmetic, so every dtype and
operation works here too. Tensors pass through staging buffers in windows, and while one window is
on the network the node prepares the next.
"""

import hashlib
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shmd_client import native
from shmd_client.distributed import calls
from shmd_client.distributed.calls import EXCHANGE, REDUCE, REDUCE_SCATTER, SPREAD, Call
from shmd_client.distributed.collectives import plans
from shmd_client.distributed.collectives.leaders import PAUSE, Leaders
from shmd_client.distributed.collectives.node import Node
from shmd_client.distributed.collectives.staging import Staging, Window, tensor_of
from shmd_client.distributed.peers import Member
from shmd_client.distributed.views import EMPTY, View, numbers, view_of
from shmd_client.distributed.work import Work
from shmd_client.link.link import Link
from shmd_client.process.clock import Deadline

_WINDOW_BYTES = 4 << 20
# Up to here, sending everything to every leader beats a second round trip.
_SMALL = 256 << 10

Views = list[View]
# A leader that has finished may leave just before its last message is seen to have arrived.
_GRACE_SECONDS = 2.0


class Cluster(Node):
    """The transport of a group that spans nodes. The lowest rank of each node is its leader."""

    def __init__(
        self, link: Link, members: Sequence[Member], index: int, timeout: float, request: Any
    ) -> None:
        super().__init__(link, members, index, timeout)
        self._index, self._size = index, len(members)
        by_node: dict[str, list[int]] = {}
        for other, member in enumerate(members):
            by_node.setdefault(member.node, []).append(other)
        # The ranks of each node, those of this node, and all ranks in order of their nodes.
        self._nodes, self._near = list(by_node.values()), by_node[self._me.node]
        self._order = list(itertools.chain(*self._nodes))
        self._weights = [(_weight(index, i), _weight(i, index)) for i in range(self._size)]
        self._staging = Staging()
        # False from when this node has begun a call until it finishes it. Another node may
        # finish first and hang up, and that must not fail the call here.
        self._between_calls = True
        self._closed = threading.Event()
        self._leaders: Leaders | None = None
        if index == self._near[0]:
            heads = [members[ranks[0]] for ranks in self._nodes]
            self._leaders = Leaders(heads, self._nodes.index(self._near), request)
            self._watcher = threading.Thread(target=self._pass_on, name="shmd-leader", daemon=True)
            self._watcher.start()

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        if self._leaders:
            self._leaders.hang_up(self._reason(error))

    def close(self, patience: float) -> None:
        super().close(patience)
        if self._leaders:
            self._closed.set()
            self._watcher.join()
            self._leaders.close(self.liveness.absence() or "")

    def _take(self, step: plans.Step) -> list[list[int]] | None:
        call, inputs, outputs = step[0], self._by_rank(step[1]), self._by_rank(step[2])
        try:
            summaries = self._summaries(call, _sizes(inputs), _sizes(outputs))
            signatures, _, _, balances, lengths = zip(*summaries, strict=True)
            if len(set(signatures)) > 1 or sum(balances) % 2**63:
                return [row[:3] for row in summaries]
            window, pieces = self._method(call, sum(map(bool, lengths)))
            most = max(_WINDOW_BYTES // max(pieces, 1) // 128 * 128, 128)
            self._staging.overlap(
                window(
                    [view.part(at, most) for view in inputs],
                    [view.part(at, most) for view in outputs],
                    [max(0, min(most, length - at)) for length in lengths],
                    call,
                )
                for at in range(0, max(lengths), most)
            )
            return None
        finally:
            self._between_calls = True

    def _by_rank(self, given: Any) -> Views:
        if isinstance(given, list):
            return [*map(View._make, given), *[EMPTY] * (self._size - len(given))]
        whole = View(*given)
        return whole.split([whole.nbytes // self._size] * self._size)

    def _summaries(self, call: Call, gives: list[int], expects: list[int]) -> list[list[int]]:
        """Gathers what native/collective.c has in a summary, from every rank of the group."""
        totals = [sum(gives), sum(gives if call.pattern == REDUCE else expects)]
        if call.pattern == REDUCE:
            gives = expects = gives[:1] * self._size
        elif call.pattern == REDUCE_SCATTER:
            totals[1] = sum(expects := expects[:1] * self._size)
        pairs = zip(self._weights, gives, expects, strict=True)
        balance = sum(out * given - back * expected for (out, back), given, expected in pairs)
        mine = view_of(numbers([call.signature, *totals, balance % 2**63, max(gives)]))
        table, sizes = numbers([[0] * 5] * self._size), [mine.nbytes] * self._size
        self._staging.overlap([self._all_gather([mine], view_of(table).split(sizes), sizes)])
        return table.tolist()

    def _method(self, call: Call, senders: int) -> tuple[Callable[..., Window], int]:
        """What moves one window, and how many views' pieces have to fit in it."""
        if call.pattern == REDUCE:
            return self._all_reduce, 1
        if call.pattern == REDUCE_SCATTER:
            return self._reduce_scatter, self._size
        # A gather is for one rank, so it is not worth spreading to every node.
        if call.pattern == SPREAD and calls.operation_of(call.signature) != "gather":
            return self._all_gather, senders
        return self._route, max(len(ranks) * (self._size - len(ranks)) for ranks in self._nodes)

    def _all_gather(self, sources: Views, targets: Views, sizes: list[int], *_: object) -> Window:
        """Each rank sends the same bytes to all that want them, so they cross to a node once."""
        leaders, per_node = self._leaders, self._by_node(sizes)
        whole = self._staging.take(sum(sizes) if leaders else 0)
        own = whole.split(per_node)[leaders.index] if leaders else EMPTY
        given = max(sources, key=lambda view: view.nbytes)
        self._in_node(SPREAD, [given], own.split(sizes[r] for r in self._near) if leaders else [])
        self._between_calls = False
        transfer = leaders.spread(whole, per_node) if leaders else None
        yield
        yield
        self._wait(transfer)
        senders = [rank for rank in self._order if sizes[rank]]
        if len(senders) == 1 and targets[senders[0]].nbytes:
            self._from_leader(whole, targets[senders[0]])
            return
        arrived = whole if leaders else self._staging.take(sum(sizes))
        self._from_leader(whole, arrived)
        for rank, part in zip(senders, arrived.split(sizes[r] for r in senders), strict=True):
            native.core.copy_view(targets[rank], part)

    def _route(self, sources: Views, targets: Views, *_: object) -> Window:
        """Any other exchange. A node sends another its pieces by sender, and then by receiver."""
        near, take = self._near, self._staging.take
        self._in_node(EXCHANGE, [sources[r] for r in near], [targets[r] for r in near])
        mine = view_of(numbers([_sizes(sources), _sizes(targets)]))
        table = tensor_of(self._to_leader(mine, [mine.nbytes] * len(near))).numpy().view("int64")
        # Sizes, with a row for each rank of this node. Only the leader has any rows.
        gives, expects = table.reshape(-1, 2, self._size).swapaxes(0, 1)
        far = [[] if ranks is near else ranks for ranks in self._nodes]
        outgoing = [
            self._to_leader(self._packed([sources[r] for r in ranks]), gives[:, ranks].sum(1))
            for ranks in far
        ]
        incoming = [take(int(expects[:, ranks].sum())) for ranks in far]
        self._wait(self._leaders.swap(outgoing, incoming) if self._leaders else None)
        for ranks, block in zip(far, incoming, strict=True):
            rows = block.split(expects[:, ranks].sum(0).tolist())
            for rank, row in zip(ranks, rows, strict=True):
                self._in_node(EXCHANGE, row.split(expects[:, rank].tolist()), [targets[rank]])
        yield from ()  # it has too many buffers to overlap other windows

    def _all_reduce(self, sources: Views, targets: Views, _: object, how: Call) -> Window:
        leaders, nbytes = self._leaders, sources[0].nbytes
        # A rank that is not the root of a `reduce` takes the result too, and drops it.
        result = target = targets[0] if targets[0].nbytes else self._staging.take(nbytes)
        own = self._reduce_in_node(how, sources[:1])
        if not leaders:
            yield
            yield
        # Between two nodes, a second round trip would save no bytes.
        elif leaders.size == 2 or own.nbytes * leaders.size <= _SMALL:
            rows, transfer = self._swap_parts(leaders, [own] * leaders.size)
            yield
            yield
            self._wait(transfer)
            self._combine(how, rows, target)
        else:
            itemsize, nodes = calls.ELEMENTS[how.element].itemsize, leaders.size
            sizes = [len(range(i, nbytes // itemsize, nodes)) * itemsize for i in range(nodes)]
            parts = own.split(size * own.nbytes // nbytes for size in sizes)
            rows, transfer = self._swap_parts(leaders, parts)
            yield
            self._wait(transfer)
            result = self._staging.take(nbytes)
            self._combine(how, rows, result.split(sizes)[leaders.index])
            transfer = leaders.spread(result, sizes)
            yield
            self._wait(transfer)
        self._from_leader(result, target)

    def _reduce_scatter(self, sources: Views, targets: Views, _: object, how: Call) -> Window:
        """A node receives only the parts of its own ranks."""
        leaders, sizes, shares = self._leaders, self._by_node(_sizes(sources)), []
        own = self._reduce_in_node(how, [sources[rank] for rank in self._order])
        if leaders:
            parts = own.split(size * own.nbytes // sum(sizes) for size in sizes)
            rows, transfer = self._swap_parts(leaders, parts)
        yield
        yield
        if leaders:
            self._wait(transfer)
            self._combine(how, rows, result := self._staging.take(sizes[leaders.index]))
            shares = result.split(sources[rank].nbytes for rank in self._near)
        self._in_node(EXCHANGE, shares, targets[:1])

    def _reduce_in_node(self, how: Call, sources: Views) -> View:
        """Gives the leader its node's result for the sources, laid end to end. Others get none."""
        dtype = calls.ELEMENTS[how.element]
        wide, given = _widened(dtype), sources[0]
        if len(sources) > 1 or wide != dtype or how.op == calls.PREMUL_SUM:
            given = self._converted(self._packed(sources), dtype, wide)
            if how.factor != 1:
                tensor_of(given).view(wide).mul_(how.factor)
        own = self._staging.take(given.nbytes if self._leaders else 0)
        op = calls.SUM if how.op in (calls.AVG, calls.PREMUL_SUM) else how.op
        # Between two ranks the leader does all the arithmetic. Sharing it would cost more copies.
        pattern = REDUCE if len(self._near) > 2 else REDUCE_SCATTER
        self._in_node(pattern, [given], [own], calls.ELEMENTS.index(wide), op)
        return own

    def _combine(self, how: Call, rows: Views, target: View) -> None:
        """Writes the final result, from each node's. It may overwrite one of the rows."""
        dtype = calls.ELEMENTS[how.element]
        wide, op = _widened(dtype), calls.SUM if how.op == calls.PREMUL_SUM else how.op
        result = target if wide == dtype and not target.layout else rows[0]
        native.core.combine_rows(result, rows, calls.ELEMENTS.index(wide), op, self._size)
        if result is not target and target.nbytes:
            native.core.copy_view(target, self._converted(result, wide, dtype))

    def _swap_parts(self, leaders: Leaders, parts: Views) -> tuple[Views, Work]:
        """Starts to send each leader its part. The rows will be what each had for this one."""
        own, others = parts[leaders.index], leaders.size - 1
        rows = self._staging.take(own.nbytes * others).split([own.nbytes] * others)
        rows.insert(leaders.index, own)
        return rows, leaders.swap(parts, rows)

    def _packed(self, views: Views) -> View:
        whole = self._staging.take(sum(_sizes(views)))
        for part, view in zip(whole.split(_sizes(views)), views, strict=True):
            native.core.copy_view(part, view)
        return whole

    def _converted(self, staged: View, old: torch.dtype, new: torch.dtype) -> View:
        if old == new:
            return staged
        result = self._staging.take(staged.nbytes // old.itemsize * new.itemsize)
        tensor_of(result).view(new).copy_(tensor_of(staged).view(old))
        return result

    def _by_node(self, sizes: list[int]) -> list[int]:
        return [sum(sizes[rank] for rank in ranks) for ranks in self._nodes]

    def _to_leader(self, given: View, sizes: Sequence[int]) -> View:
        """Gathers the node's bytes in its leader. The result is empty in the other ranks."""
        sizes = [int(size) for size in sizes] if self._leaders else []
        whole = self._staging.take(sum(sizes))
        self._in_node(SPREAD, [given], whole.split(sizes))
        return whole

    def _from_leader(self, source: View, target: View) -> None:
        """Copies the leader's `source` into the `target` of each rank of the node."""
        self._in_node(SPREAD, [source] * len(self._near) if self._leaders else [], [target])

    def _in_node(self, pattern: int, inputs: Views, outputs: Views, *reduction: int) -> None:
        self._check()
        summaries = super()._take((Call(pattern, 0, *reduction), inputs, outputs))
        assert not summaries, "the ranks had agreed on this call"

    def _wait(self, transfer: Work | None) -> None:
        """Only a leader has a transfer to wait for."""
        if not (transfer and self._leaders):
            return
        wait, grace = Deadline(math.inf), Deadline(_GRACE_SECONDS)
        while not transfer.sleep(PAUSE):
            self._check()
            self._check_time(wait.spent, self._leaders.late())
            if not self._leaders.is_cut_off():
                grace = Deadline(_GRACE_SECONDS)
            elif grace.expired:
                transfer.finish(ConnectionError("it closed in the middle of a message"))
        if error := transfer.exception():
            self._check()
            raise self._died(self.liveness.absence() or self._leaders.cause(error)) from error

    def _pass_on(self) -> None:
        """A leader's thread, which passes on a failure even while the leader is in no call."""
        assert self._leaders
        while not self._closed.wait(PAUSE):
            # Every call ends within the node, so a rank that has finished its last one and gone
            # leaves its leader with nothing more to do over gloo.
            if reason := self.liveness.absence():
                self._leaders.hang_up(reason)
                return
            if (reason := self._leaders.note()) and self._between_calls:
                self.fail(self._died(reason))
                return


def _weight(sender: int, receiver: int) -> int:
    digest = hashlib.blake2b(f"{sender} {receiver}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") | 1


def _widened(dtype: torch.dtype) -> torch.dtype:
    """Half types travel as float32, so that they are rounded only once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _sizes(views: Views) -> list[int]:
    return [view.nbytes for view in views]
