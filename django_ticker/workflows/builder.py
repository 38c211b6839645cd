"""Steps, sequences and groups: immutable plans of jobs."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any, Self

from asgiref.sync import sync_to_async

from django_ticker import clock
from django_ticker.choices import Kind, OnConflict, RunCondition
from django_ticker.db.types import Row
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.enqueue import build_call_fields, build_group_row, enqueue_rows
from django_ticker.jobs.results import SOLE_RESULT
from django_ticker.jobs.uniqueness import REPLACE_CHAIN_MESSAGE
from django_ticker.models import TimeTicker
from django_ticker.options import read_option
from django_ticker.registry import FunctionSpec
from django_ticker.template_safety import alters_data
from django_ticker.text import format_value
from django_ticker.workflows.compiler import ChainCompiler, ChainPart, ChildLink, NodePosition, Tail

MAX_STEPS = 100_000
MAX_DEPTH = 1000


class Chain(ChainPart):
    """A step, a sequence or a group, with its children. Nothing is stored until `enqueue()`."""

    size = 1
    depth = 1
    tail_depth = 1
    on_conflict = OnConflict.KEEP

    def with_child(self, child: Chain, when: RunCondition | str = RunCondition.ON_SUCCESS) -> Self:
        """Return a copy of this chain with `child` attached. This chain is unchanged.

        `child` runs if the `RunCondition` given as `when` is met, and is skipped otherwise. Raises
        `TickerValidationError` if an argument is invalid, or the chain exceeds a size limit.
        """
        condition = read_option("run_condition", when) or RunCondition.ON_SUCCESS
        chain = copy(self)
        chain.last_child = ChildLink(child, condition, self.last_child)
        chain._include_part(child, parent_depth=self.tail_depth)
        return chain

    @alters_data
    def enqueue(self) -> TimeTicker:
        """Store the chain atomically and return its first job, or raise `TickerValidationError`."""
        return enqueue_chains([self])[0]

    @alters_data
    async def aenqueue(self) -> TimeTicker:
        """The async version of `enqueue()`."""
        return await sync_to_async(self.enqueue)()

    def _include_part(self, part: object, parent_depth: int) -> Chain:
        if not isinstance(part, Chain):
            message = f"{format_value(part)} is not a step. Use function.step(...)."
            raise TickerValidationError(message)
        self.size += part.size
        self.depth = max(self.depth, parent_depth + part.depth)
        if self.size > MAX_STEPS:
            raise TickerValidationError(f"A chain must have at most {MAX_STEPS:,} steps.")
        if self.depth > MAX_DEPTH:
            raise TickerValidationError(f"A chain must be at most {MAX_DEPTH:,} deep.")
        return part


class Step(Chain):
    """One call of a function, as returned by `function.step()`."""

    def __init__(
        self,
        spec: FunctionSpec,
        options: Mapping[str, Any],
        arguments: dict[str, Any],
        positional_count: int | None = None,
    ) -> None:
        self.spec, self.options, self.arguments = spec, options, arguments
        self.positional_count = positional_count
        self.on_conflict = options.get("on_conflict", OnConflict.KEEP)

    def compile_into(self, compiler: ChainCompiler, position: NodePosition) -> None:
        call_fields = build_call_fields(self.spec, self.arguments, self.positional_count)
        shared_fields = compiler.get_shared_fields(self.spec, self.options)
        compiler.add_row(shared_fields | call_fields, position)


class Sequence(Chain):
    def __init__(self, parts: Iterable[object]) -> None:
        self.size = self.tail_depth = 0
        self.parts: list[Chain] = []
        for part in parts:
            self.parts.append(chain := self._include_part(part, parent_depth=self.tail_depth))
            self.tail_depth += chain.tail_depth
        if not self.parts:
            raise TickerValidationError("sequence() needs at least one step, got none.")
        self.on_conflict = self.parts[0].on_conflict

    def compile_into(self, compiler: ChainCompiler, position: NodePosition) -> None:
        entries, parent, condition = [], position.parent, position.condition
        for part in self.parts[:-1]:
            tail = Tail()
            entries.append((part, NodePosition(tail, parent, condition, position.group_id)))
            parent, condition = tail, RunCondition.ON_SUCCESS
        entries.append((self.parts[-1], position._replace(parent=parent, condition=condition)))
        compiler.pending += reversed(entries)


class Group(Chain):
    def __init__(self, members: Iterable[object], description: str = "") -> None:
        self.description = read_option("description", description)
        self.size = 0  # Only the members count against MAX_STEPS.
        self.members = [self._include_part(member, parent_depth=1) for member in members]
        self.size = self.size or 1

    def compile_into(self, compiler: ChainCompiler, position: NodePosition) -> None:
        row = build_group_row(self.description, compiler.now)
        for index, member in reversed(list(enumerate(self.members))):
            child = NodePosition(Tail(), position.tail, RunCondition.IN_PROGRESS, row["id"], index)
            compiler.pending.append((member, child))
        compiler.add_row(row, position)


def sequence(*steps: Chain | Iterable[Chain]) -> Sequence:
    """Return a chain in which each of `steps` runs when the previous one has succeeded.

    Each argument is a chain or an iterable of chains. `with_child()` attaches to the last step.
    Raises `TickerValidationError` if `steps` is empty, holds a non-chain, or exceeds a size limit.
    """
    return Sequence(_flatten_iterables(steps))


def group(*members: Chain | Iterable[Chain], description: str = "") -> Group:
    """Return a chain whose `members` run concurrently. `description` labels the group's row.

    Each argument is a chain or an iterable of chains. The group's children wait for all members,
    and their `parent_result` lists the members' results in order. Raises `TickerValidationError`
    if a member is not a chain, or the group exceeds a size limit.
    """
    return Group(_flatten_iterables(members), description)


def _flatten_iterables(items: Iterable[object]) -> Iterator[object]:
    for item in items:
        if isinstance(item, Iterable) and not isinstance(item, str | Mapping):
            yield from item
        else:
            yield item


def enqueue_chains(chains: Iterable[Chain]) -> list[TimeTicker]:
    now, chains = clock.now(), list(chains)
    if any(chain.on_conflict == OnConflict.REPLACE and chain.size > 1 for chain in chains):
        raise TickerValidationError({"on_conflict": REPLACE_CHAIN_MESSAGE})
    return enqueue_rows([(ChainCompiler(each, now).rows, each.on_conflict) for each in chains])


def compile_returned_work(chain: Chain) -> list[Row]:
    """Return the rows of a chain that a function returned, under one group row."""
    if isinstance(chain, Group) and chain.last_child is None:
        rows = ChainCompiler(chain, clock.now()).rows
    else:
        wrapper = Group(())
        wrapper.members = [chain]  # The wrapper doesn't count against the limits.
        rows = ChainCompiler(wrapper, clock.now()).rows
        for row in rows:
            if row.get("group_id") == rows[0]["id"] and row.get("position") is not None:
                row["position"] = SOLE_RESULT
    rows[0]["kind"] = Kind.RETURNED.value
    return rows
