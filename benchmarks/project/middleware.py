from contextlib import nullcontext


class NoOpMiddleware:
    def around(self, job):
        return nullcontext()
