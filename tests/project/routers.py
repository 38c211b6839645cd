class ReplicaRouter:
    """Reads of the ticker's models go to a replica, which in the tests can't be opened."""

    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "django_ticker" else None

    def db_for_write(self, model, **hints):
        return "jobs" if model._meta.app_label == "django_ticker" else None
