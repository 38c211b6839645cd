from django.template import Context, Template

from django_ticker.models import CronTicker, Job
from tests.project.app import tickers
from tests.support.jobs import drain_jobs, make_cron


def get_stored_rows():
    return [list(model.objects.order_by("pk").values()) for model in (Job, CronTicker)]


def get_own_attribute_names(subject):
    """The public attributes that this package defines on the class of `subject`."""
    classes = [cls for cls in type(subject).__mro__ if cls.__module__.startswith("django_ticker")]
    return {name for cls in classes for name in vars(cls) if not name.startswith("_")}


def test_rendering_any_public_attribute_changes_no_row(db):
    finished_job = tickers.noop.enqueue()
    drain_jobs()
    subjects = [
        Job.objects.get(pk=finished_job.pk),
        tickers.noop.using(run_after=60).enqueue(),
        make_cron(),
        make_cron(is_enabled=False),
        Job.objects.all(),
        CronTicker.objects.all(),
        tickers.noop.step(),
    ]
    expected_rows = get_stored_rows()

    for subject in subjects:
        for name in get_own_attribute_names(subject) - {"objects", "from_db", "from_schedule"}:
            Template(f"{{{{ subject.{name} }}}}").render(Context({"subject": subject}))
            assert get_stored_rows() == expected_rows, name
