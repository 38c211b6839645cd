from contextlib import contextmanager
from contextvars import ContextVar

from tests.support import event_log

tenant = ContextVar("tenant", default=None)


class TenantMiddleware:
    def on_enqueue(self, job):
        job.metadata["tenant"] = tenant.get()

    @contextmanager
    def around(self, job):
        with tenant.set(job.metadata.get("tenant")):
            try:
                yield
            except ValueError as error:  # Swallowed, which must not make the job a success.
                event_log.write_event("middleware", label=str(error))
