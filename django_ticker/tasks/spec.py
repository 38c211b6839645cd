"""The registry's entry for a task."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django_ticker.registry import FunctionSpec
from django_ticker.serialization.signature import Signature


@dataclass(frozen=True, kw_only=True)
class TaskSpec(FunctionSpec):
    task: Any

    @cached_property
    def signature(self) -> Signature:
        # As with any backend, a task gets plain JSON regardless of its annotations.
        return Signature(self.name, self.task.func, skip=int(self.task.takes_context), typed=False)
