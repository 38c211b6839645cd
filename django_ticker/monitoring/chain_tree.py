"""Builds the tree of a job's chain for its admin page. A group is collapsed into one node."""

from collections import defaultdict
from dataclasses import dataclass, field
from uuid import UUID

from django.db.models import Count

from django_ticker.choices import FINISHED, Status
from django_ticker.models import Job
from django_ticker.monitoring.access import Access

MAX_NODES = 200
_MAX_ANCESTORS = 20
_LABEL_FIELDS = ("function", "description", "status", "kind", "run_condition")


@dataclass
class TreeNode:
    job: Job
    depth: int
    counts: dict[str, int] = field(default_factory=dict)  # A group's job count by status.

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def done(self) -> int:
        return sum(self.counts.get(status, 0) for status in FINISHED)


def build_chain_tree(job: Job, access: Access) -> tuple[list[TreeNode], bool]:
    """Return the nodes in depth-first order, and whether `MAX_NODES` truncated them."""
    # Only a chain's root can be an occurrence.
    if not (job.root_id or job.has_children) or not access.time_tickers:
        return [], False
    root = _find_tree_root(job)
    queryset = root.descendants().filter(group_id=job.group_id)
    queryset = queryset.only(*_LABEL_FIELDS, "parent_id", "run_after", "origin")
    descendants = list(queryset[: MAX_NODES + 1])
    children = defaultdict(list)
    for descendant in descendants[:MAX_NODES]:
        children[descendant.parent_id].append(descendant)
    groups = Job.objects.filter(pk=job.group_id) if job.group_id else ()
    nodes = [TreeNode(group, 0) for group in groups]
    stack = [TreeNode(root, len(nodes))]
    while stack:
        nodes.append(node := stack.pop())
        stack += [TreeNode(child, node.depth + 1) for child in reversed(children[node.job.pk])]
    nodes = [node for node in nodes if access.allows_job(node.job)]
    _count_members({node.job.pk: node for node in nodes if node.job.kind})
    return nodes, len(descendants) > MAX_NODES


def _find_tree_root(job: Job) -> Job:
    """Return the chain's root or, inside a group, the member that `job` descends from."""
    if job.group_id is None:
        return Job.objects.filter(pk=job.root_id).first() or job
    for _ in range(_MAX_ANCESTORS):
        if job.parent_id == job.group_id or job.parent is None:
            break
        job = job.parent
    return job


def _count_members(groups: dict[UUID, TreeNode]) -> None:
    members = Job.objects.filter(group_id__in=groups).values("group_id", "status").order_by()
    rows = members.annotate(count=Count("status"))
    for row in sorted(rows, key=lambda row: Status.values.index(row["status"])):
        groups[row["group_id"]].counts[row["status"]] = row["count"]
