"""How a project tests its jobs. Run these with `python manage.py test example_project`."""

from datetime import timedelta

from django.core import mail
from django.test import TestCase

from django_ticker import Status
from django_ticker.models import CronTicker, Job
from django_ticker.testing import run_due, virtual_time
from example_project.shop import orders, tickers
from example_project.shop.models import Product


class ShopTests(TestCase):
    def setUp(self):
        CronTicker.objects.filter(name="sync-catalog").update(is_enabled=False)

    def test_only_the_unpaid_order_gets_a_reminder(self):
        with virtual_time("2030-01-07 09:00") as clock:
            orders.place_order("ada@example.com")
            orders.mark_paid(orders.place_order("grace@example.com"))

            clock.advance(timedelta(hours=23))
            assert mail.outbox == []
            clock.advance(timedelta(hours=1))

        assert [message.to for message in mail.outbox] == [["ada@example.com"]]
        assert Job.objects.get(function="notify-warehouse").retry_count == 2

    def test_an_import_reports_once_at_the_end(self):
        tickers.start_import([f"SKU-{n},9.90" for n in range(120)])

        run_due()

        assert Product.objects.count() == 120
        assert [message.body for message in mail.outbox] == ["Imported 120 prices."]

    def test_a_bad_line_takes_the_failure_branch(self):
        tickers.start_import(["SKU-1,9.90", "SKU-2,free"])

        run_due(raise_errors=False)

        assert not Product.objects.exists()
        assert [message.subject for message in mail.outbox] == ["Import failed"]

    def test_one_sellers_backlog_does_not_delay_another(self):
        tickers.push_stock.enqueue_many([{"seller": "acme", "sku": str(n)} for n in range(70)])
        other = tickers.push_stock.enqueue("globex", "1")

        jobs = run_due()

        assert (len(jobs), other in jobs) == (61, True)

    def test_a_week_of_crons(self):
        with virtual_time("2030-01-07 09:00") as clock:
            jobs = clock.advance(timedelta(days=7))

        assert sorted(job.function for job in jobs) == ["backup"] * 7 + ["sessions"]
        assert {job.status for job in jobs} == {Status.SUCCEEDED}
