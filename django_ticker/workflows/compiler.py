"""Flattens a chain into the rows of its jobs."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django_ticker.choices import RunCondition
from django_ticker.db.types import Row
from django_ticker.jobs.enqueue import build_shared_fields
from django_ticker.jobs.transitions import HOLD
from django_ticker.jobs.uniqueness import reject_child_key
from django_ticker.registry import FunctionSpec


class ChainPart:
    """What the compiler needs from a chain. Its *tail* is the job that its children wait for."""

    last_child: ChildLink | None = None

    def compile_into(self, compiler: ChainCompiler, position: NodePosition) -> None:
        raise NotImplementedError


class ChildLink(NamedTuple):
    """An item of a linked list, so that adding a child copies nothing."""

    node: ChainPart
    condition: RunCondition
    previous: ChildLink | None


@dataclass(slots=True)
class Tail:
    """A reference to the row of a node's tail, which is set when that row is built."""

    row: Any = None


class NodePosition(NamedTuple):
    """A node's parent, run condition and group."""

    tail: Tail
    parent: Tail | None = None
    condition: RunCondition | None = None
    group_id: UUID | None = None
    member_index: int | None = None


class ChainCompiler:
    """Builds `rows`, parents first, without recursion: a chain can exceed the recursion limit."""

    def __init__(self, root: ChainPart, now: datetime) -> None:
        self.rows: list[Row] = []
        self.now = now
        self._shared_fields: dict[tuple[int, int], Row] = {}
        self.pending = [(root, NodePosition(Tail()))]
        while self.pending:
            node, position = self.pending.pop()
            child = node.last_child
            while child:
                placement = NodePosition(Tail(), position.tail, child.condition, position.group_id)
                self.pending.append((child.node, placement))
                child = child.previous
            node.compile_into(self, position)

    def get_shared_fields(self, spec: FunctionSpec, options: Mapping[str, Any]) -> Row:
        if (key := (id(spec), id(options))) not in self._shared_fields:
            self._shared_fields[key] = build_shared_fields(spec.name, spec, options, self.now)
        return self._shared_fields[key]

    def add_row(self, row: Row, position: NodePosition) -> None:
        if position.parent and position.condition:
            reject_child_key(row.get("key"))
            parent = position.parent.row
            parent["has_children"] = True
            row.update(
                parent_id=parent["id"],
                run_condition=position.condition.value,
                root_id=self.rows[0]["id"],
                group_id=position.group_id,
                position=position.member_index,
            )
            if not (position.condition == RunCondition.IN_PROGRESS and parent.get("started_at")):
                HOLD.apply_to_row(row, started_at=None)
        position.tail.row = row
        self.rows.append(row)
