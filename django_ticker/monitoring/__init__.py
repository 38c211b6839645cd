"""Read-only queries for operators: diagnostics (`why`), health checks and statistics."""
