"""Gives each job its own Django connection objects, over pooled database sessions."""

from django_ticker.execution.connections.limit import ConnectionLimit
from django_ticker.execution.connections.scope import (
    ConnectionScope,
    install_scoped_connections,
    task_scope,
    thread_state,
)

__all__ = [
    "ConnectionLimit",
    "ConnectionScope",
    "install_scoped_connections",
    "task_scope",
    "thread_state",
]
