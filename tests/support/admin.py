"""Admin URLs."""

HOME = "/admin/django_ticker/"
JOBS, CRONS = f"{HOME}timeticker/", f"{HOME}cronticker/"


def get_change_url(ticker):
    return f"{HOME}{ticker._meta.model_name}/{ticker.pk}/change/"
