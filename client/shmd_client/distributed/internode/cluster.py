"""Collectives over several nodes: shared memory within each, and gloo between their leaders.

gloo only moves bytes. The same kernels as on one node do all the arithmetic, so every dtype and
operation works here too. Tensors pass through staging buffers in windows, and while one window is
on the network the node prepares the next.
"""

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shmd_client import native
from shmd_client.distributed import calls
from shmd_client.distributed.calls import Reduction
from shmd_client.distributed.collectives.local import LocalGroup, Views
from shmd_client.distributed.internode.leaders import Leaders
from shmd_client.distributed.internode.staging import Stages, Staging
from shmd_client.distributed.peers import Member
from shmd_client.distributed.views import EMPTY, View, blank, numbers, view_of
from shmd_client.distributed.work import PendingWork
from shmd_protos.errors import Mismatch

_STAGE = 4 << 20
# Up to here, sending everything to every leader beats a second round trip.
_SMALL = 256 << 10
_WATCH_SECONDS = 0.1
# The signature of a step within a node. The ranks have agreed on the call by then.
_INTERNAL = calls.BARRIER


class Cluster:
    """Has LocalGroup's collectives, with roots and list indices that count the whole group."""

    def __init__(
        self, local: LocalGroup, members: Sequence[Member], index: int, request: Any
    ) -> None:
        self._local, self._members, self._index, self._size = local, members, index, len(members)
        by_node: dict[str, list[int]] = {}
        for other, member in enumerate(members):
            by_node.setdefault(member.node, []).append(other)
        self._nodes = list(by_node.values())
        self._near = by_node[members[index].node]
        self._order = list(itertools.chain(*self._nodes))
        self._weights = [(_weight(index, i), _weight(i, index)) for i in range(self._size)]
        self._leaders: Leaders | None = None
        self._staging = Staging()
        # False from when this node has begun a call until it finishes it. Another node may
        # finish first and hang up, and that must not fail the call here.
        self._between_calls = True
        self._closed = threading.Event()
        if local.index == 0:
            heads = [members[ranks[0]] for ranks in self._nodes]
            self._leaders = Leaders(local, heads, self._nodes.index(self._near), request)
            self._watcher = threading.Thread(target=self._watch, name="shmd-leader", daemon=True)
            self._watcher.start()

    def close(self) -> None:
        if self._leaders:
            self._closed.set()
            self._watcher.join()
            self._leaders.close(self._local.liveness.absence() or "")

    def reduce(self, signature: int, reduction: Reduction, tensor: View, root: int) -> None:
        sizes = [tensor.nbytes] * self._size
        with self._call(signature, sizes, sizes, (tensor.nbytes, tensor.nbytes)):
            # A rank that is not the root takes the result too, and drops it.
            spare = (
                None if root in (-1, self._index) else view_of(blank(min(tensor.nbytes, _STAGE)))
            )
            windows = (tensor.part(at, _STAGE) for at in range(0, tensor.nbytes, _STAGE))
            self._staging.overlap(
                self._all_reduce(
                    reduction, window, spare.part(0, window.nbytes) if spare else window
                )
                for window in windows
            )

    def reduce_scatter(
        self, signature: int, reduction: Reduction, inputs: Sequence[View], output: View
    ) -> None:
        sizes, step = _sizes(inputs), _step(self._size)
        with self._call(signature, sizes, [output.nbytes] * self._size):
            self._staging.overlap(
                self._reduce_scatter(
                    reduction, [view.part(at, step) for view in inputs], output.part(at, step)
                )
                for at in range(0, max(sizes), step)
            )

    def exchange(self, signature: int, inputs: Views, outputs: Views, alike: bool) -> None:
        sources, targets = [v or EMPTY for v in inputs], [v or EMPTY for v in outputs]
        with self._call(signature, _sizes(inputs), _sizes(outputs)) as longest:
            if not any(longest):
                return
            # A gather is for one rank, so it is not worth spreading to every node.
            if alike and calls.operation_of(signature) != "gather":
                self._spread(max(sources, key=lambda view: view.nbytes), targets, longest)
            else:
                self._route(sources, targets, max(longest))

    @contextlib.contextmanager
    def _call(
        self,
        signature: int,
        gives: list[int],
        expects: list[int],
        totals: tuple[int, int] | None = None,
    ) -> Iterator[list[int]]:
        """Checks that all ranks agree, as native/collective.h does. Yields each one's longest."""
        pairs = zip(self._weights, gives, expects, strict=True)
        balance = sum(out * given - back * expected for (out, back), given, expected in pairs)
        summary = [signature, *(totals or (sum(gives), sum(expects))), balance % 2**63, max(gives)]
        try:
            mine = view_of(numbers(summary))
            table, sizes = blank(mine.nbytes * self._size), [mine.nbytes] * self._size
            self._staging.overlap([self._all_gather(mine, sizes, view_of(table).split(sizes))])
            summaries = table.view(torch.int64).view(self._size, -1).tolist()
            unbalanced = sum(row[3] for row in summaries) % 2**63
            if unbalanced or any(row[0] != signature for row in summaries):
                ranks = [member.rank for member in self._members]
                raise calls.disagreement(ranks, [row[:3] for row in summaries])
            yield [row[4] for row in summaries]
        except Mismatch:
            raise
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._between_calls = True

    def _all_gather(self, given: View, sizes: list[int], targets: Sequence[View]) -> Stages:
        """Copies each rank's bytes into its entry of `targets`, unless that is empty."""
        leaders, per_node = self._leaders, self._by_node(sizes)
        whole = self._staging.take(sum(sizes) if leaders else 0)
        own = whole.split(per_node)[leaders.index] if leaders else None
        self._to_leader(given, [sizes[rank] for rank in self._near], own)
        self._between_calls = False
        transfer = leaders and leaders.spread(whole, per_node)
        yield True
        yield True
        if leaders and transfer:
            leaders.wait(transfer)
        senders = [rank for rank in self._order if sizes[rank]]
        if len(senders) == 1 and targets[senders[0]].nbytes:
            self._from_leader(view_of(whole), targets[senders[0]])
            return
        arrived = view_of(whole if leaders else self._staging.take(sum(sizes)))
        self._from_leader(arrived, arrived)
        for rank, part in zip(senders, arrived.split(sizes[r] for r in senders), strict=True):
            native.core.copy_view(targets[rank], part)

    def _spread(self, source: View, targets: list[View], lengths: list[int]) -> None:
        """An exchange in which a rank sends the same bytes to all: they cross to a node once."""
        step = _step(sum(map(bool, lengths)))
        self._staging.overlap(
            self._all_gather(
                source.part(at, step),
                [max(0, min(step, length - at)) for length in lengths],
                [target.part(at, step) for target in targets],
            )
            for at in range(0, max(lengths), step)
        )

    def _route(self, sources: list[View], targets: list[View], longest: int) -> None:
        """Any other exchange. `near` ranks are on this node, and `far` ones are not."""
        near, order = self._near, self._order
        far = [rank for rank in order if rank not in near]
        self._local.exchange(
            _INTERNAL, [sources[r] for r in near], [targets[r] for r in near], False
        )
        mine = view_of(numbers([_sizes([views[r] for r in far]) for views in (sources, targets)]))
        table = self._to_leader(mine, [mine.nbytes] * len(near)).view(torch.int64)
        # For the leader: by near rank, then giving or expecting, then far rank.
        lengths = table.view(-1, 2, len(far))
        step = _step(max(len(ranks) * (self._size - len(ranks)) for ranks in self._nodes))
        for at in range(0, longest, step):
            with self._staging.alone():
                self._route_window(
                    [sources[rank].part(at, step) for rank in far],
                    [targets[rank].part(at, step) for rank in far],
                    *(lengths - at).clamp_(0, step).unbind(1),
                )

    def _route_window(
        self, sources: list[View], targets: list[View], gives: Tensor, expects: Tensor
    ) -> None:
        take, sizes = self._staging.take, gives.sum(1).tolist()
        gathered = self._to_leader(view_of(_packed(sources, take)), sizes, take(sum(sizes)))
        shares: Views = [None] * len(self._near)
        if self._leaders:
            relayed = view_of(self._relay(self._leaders, gathered, gives, expects))
            shares = relayed.split(expects.sum(1).tolist())
        incoming = view_of(take(sum(_sizes(targets))))
        self._local.exchange(_INTERNAL, shares, self._leader_only(incoming), False)
        for target, part in zip(targets, incoming.split(_sizes(targets)), strict=True):
            native.core.copy_view(target, part)

    def _relay(self, leaders: Leaders, gathered: Tensor, gives: Tensor, expects: Tensor) -> Tensor:
        """Pieces come by near rank and then far rank, and the result is in that order too."""
        counts = [0 if ranks is self._near else len(ranks) for ranks in self._nodes]
        totals = [
            [int(block.sum()) for block in sizes.split(counts, dim=1)] for sizes in (gives, expects)
        ]
        # On the wire each node's pieces go by receiver and then by sender.
        take = self._staging.take
        outgoing, received = _packed(_transposed(gathered, gives), take), take(sum(totals[1]))
        leaders.wait(leaders.swap(outgoing.split(totals[0]), received.split(totals[1])))
        blocks = view_of(received).split(totals[1])
        rows = [
            block.split(sizes.sum(1).tolist())
            for block, sizes in zip(blocks, expects.split(counts, dim=1), strict=True)
        ]
        return _packed([view for column in zip(*rows, strict=True) for view in column], take)

    def _all_reduce(self, reduction: Reduction, source: View, target: View) -> Stages:
        leaders, dtype = self._leaders, calls.ELEMENTS[reduction.element]
        own = self._reduce_in_node(reduction, [source])
        if not leaders:
            yield True
            yield True
            self._from_leader(EMPTY, target)
            return
        nodes = leaders.size
        # Between two nodes, a second round trip would save no bytes.
        if nodes == 2 or len(own) * nodes <= _SMALL:
            rows, transfer = self._swap_parts(leaders, [own] * nodes)
            yield True
            yield True
            leaders.wait(transfer)
            self._combine(reduction, rows, result := target)
        else:
            parts = own.view(_widened(dtype)).tensor_split(nodes)
            rows, transfer = self._swap_parts(leaders, [part.view(torch.uint8) for part in parts])
            yield True
            leaders.wait(transfer)
            sizes = [len(part) * dtype.itemsize for part in parts]
            whole = self._staging.take(source.nbytes)
            self._combine(reduction, rows, view_of(whole).split(sizes)[leaders.index])
            transfer = leaders.spread(whole, sizes)
            yield True
            leaders.wait(transfer)
            result = view_of(whole)
        self._from_leader(result, target)

    def _reduce_scatter(self, reduction: Reduction, sources: list[View], target: View) -> Stages:
        """A node receives only the parts of its own ranks."""
        leaders, dtype = self._leaders, calls.ELEMENTS[reduction.element]
        own = self._reduce_in_node(reduction, [sources[rank] for rank in self._order])
        shares: Views = [None] * len(self._near)
        if leaders:
            growth = _widened(dtype).itemsize // dtype.itemsize
            sizes = [nbytes * growth for nbytes in self._by_node(_sizes(sources))]
            rows, transfer = self._swap_parts(leaders, own.split(sizes))
        yield True
        yield True
        if leaders:
            leaders.wait(transfer)
            result = view_of(self._staging.take(sizes[leaders.index] // growth))
            self._combine(reduction, rows, result)
            shares = result.split(sources[rank].nbytes for rank in self._near)
        self._local.exchange(_INTERNAL, shares, self._leader_only(target), False)

    def _reduce_in_node(self, reduction: Reduction, sources: Sequence[View]) -> Tensor:
        """Gives the leader its node's result for the sources, laid end to end. Others get none."""
        dtype = calls.ELEMENTS[reduction.element]
        wide, given = _widened(dtype), sources[0]
        if len(sources) > 1 or wide != dtype or reduction.op == calls.PREMUL_SUM:
            values = _packed(sources, self._staging.take).view(dtype)
            if wide != dtype:
                values = self._staging.take(len(values) * wide.itemsize).view(wide).copy_(values)
            given = view_of(values.mul_(reduction.factor) if reduction.factor != 1 else values)
        op = calls.SUM if reduction.op in (calls.AVG, calls.PREMUL_SUM) else reduction.op
        own = self._staging.take(given.nbytes if self._leaders else 0)
        partial = Reduction(calls.ELEMENTS.index(wide), op)
        if len(self._near) > 2:
            self._local.reduce_into(_INTERNAL, partial, given, view_of(own))
        else:  # Sharing out so little arithmetic would cost more in copies than it saves.
            inputs = [given, EMPTY][: len(self._near)]
            self._local.reduce_scatter(_INTERNAL, partial, inputs, view_of(own))
        return own

    def _combine(self, reduction: Reduction, rows: Sequence[Tensor], target: View) -> None:
        """Writes the final result, from each node's. It may overwrite one of the rows."""
        dtype = calls.ELEMENTS[reduction.element]
        wide, op = _widened(dtype), calls.SUM if reduction.op == calls.PREMUL_SUM else reduction.op
        views = [view_of(row) for row in rows]
        result = target if wide == dtype and not target.layout else views[0]
        native.core.combine_rows(result, views, calls.ELEMENTS.index(wide), op, self._size)
        if wide != dtype and target.nbytes:
            rounded = self._staging.take(target.nbytes).view(dtype).copy_(rows[0].view(wide))
            result = view_of(rounded)
        if result is not target:
            native.core.copy_view(target, result)

    def _swap_parts(
        self, leaders: Leaders, parts: Sequence[Tensor]
    ) -> tuple[list[Tensor], PendingWork]:
        """Starts to send each leader its part. The rows will be what each had for this one."""
        own = parts[leaders.index]
        others = self._staging.take(len(own) * (leaders.size - 1))
        rows = list(others.split([len(own)] * (leaders.size - 1)))
        rows.insert(leaders.index, own)
        return rows, leaders.swap(parts, rows)

    def _by_node(self, sizes: list[int]) -> list[int]:
        return [sum(sizes[rank] for rank in ranks) for ranks in self._nodes]

    def _to_leader(self, given: View, sizes: list[int], into: Tensor | None = None) -> Tensor:
        """Gathers the node's bytes in its leader. The result is empty in the other ranks."""
        whole = blank(sum(sizes) if self._leaders else 0) if into is None else into
        targets = view_of(whole).split(sizes if self._leaders else [0] * len(self._near))
        self._local.exchange(_INTERNAL, self._leader_only(given), targets, True)
        return whole

    def _from_leader(self, source: View, target: View) -> None:
        """Copies the leader's `source` into the `target` of each rank of the node."""
        sources = [source if self._leaders else None] * len(self._near)
        self._local.exchange(_INTERNAL, sources, self._leader_only(target), True)

    def _leader_only(self, view: View) -> Views:
        return [view, *[None] * (len(self._near) - 1)]

    def _fail(self, error: BaseException) -> None:
        self._local.fail(error)
        if self._leaders:
            self._leaders.hang_up(self._local.reason(error))

    def _watch(self) -> None:
        """Passes on a death even while the leader itself is not in a call."""
        assert self._leaders
        while not self._closed.wait(_WATCH_SECONDS):
            # Every call ends within the node, so a rank that has finished its last one and gone
            # leaves its leader with nothing more to do over gloo.
            if reason := self._local.liveness.absence():
                self._leaders.hang_up(reason)
                return
            if (reason := self._leaders.note()) and self._between_calls:
                self._fail(self._local.died(reason))
                return


def _weight(sender: int, receiver: int) -> int:
    digest = hashlib.blake2b(f"{sender} {receiver}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") | 1


def _widened(dtype: torch.dtype) -> torch.dtype:
    """Half types travel as float32, so that they are rounded only once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _sizes(views: Views) -> list[int]:
    return [view.nbytes if view else 0 for view in views]


def _step(pieces: int) -> int:
    """How many bytes of each piece fit a staging buffer together."""
    return max(_STAGE // pieces // 128 * 128, 128)


def _packed(views: Sequence[View], allocate: Callable[[int], Tensor]) -> Tensor:
    sizes = _sizes(views)
    whole = allocate(sum(sizes))
    for part, view in zip(view_of(whole).split(sizes), views, strict=True):
        native.core.copy_view(part, view)
    return whole


def _transposed(data: Tensor, sizes: Tensor) -> list[View]:
    """`data` is a matrix of pieces with these sizes, row by row. Gives it column by column."""
    pieces, width = view_of(data).split(sizes.flatten().tolist()), sizes.shape[1]
    return [piece for column in range(width) for piece in pieces[column::width]]
