"""The shop's background work."""

import asyncio
import logging
from decimal import Decimal, InvalidOperation
from itertools import batched
from uuid import UUID

from django.core.mail import send_mail

from django_ticker import Fail, RunCondition, Skip, get_context, group, ticker_function
from django_ticker.models import TimeTicker
from example_project.shop.models import Order, Product

logger = logging.getLogger(__name__)

CHUNK_SIZE = 50


@ticker_function("send-reminder", retries=3, retry_intervals=[30, 60, 300], queue_name="mail")
def send_reminder(order_id: UUID) -> None:
    """Reminds a customer of an order that is still unpaid."""
    order = Order.objects.get(pk=order_id)
    if order.is_paid:
        raise Skip(f"{order} is already paid.")
    send_mail("Your order is waiting", f"{order} is not paid yet.", None, [order.email])
    logger.info("Reminded %s.", order.email)


@ticker_function("sync-catalog", "*/5 * * * * *", overlap="skip", expect_success_within=60)
async def sync_catalog() -> int:
    """Fetches the supplier's prices. A sleep simulates the request."""
    await asyncio.sleep(0.2)
    return await Product.objects.acount()


@ticker_function("notify-warehouse", retries=4, retry_intervals=[1, 2, 30])
def notify_warehouse(order_id: UUID) -> str:
    """Calls the warehouse's webhook. The simulated warehouse fails the first two attempts."""
    if get_context().retry_count < 2:
        raise ConnectionError("The warehouse answered 503 Service Unavailable.")
    return f"parcel-{order_id.hex[-6:]}"


@ticker_function("push-stock", concurrency=2, rate="60/m", limit_by="seller")
def push_stock(seller: str, sku: str) -> None:
    """Tells a marketplace about stock. It allows each seller 60 calls a minute, 2 at a time."""
    logger.info("Pushed %s for %s.", sku, seller)


@ticker_function("import-prices")
def import_prices(lines: list[str]) -> object:
    """Splits a price list of "sku,price" lines into chunks, which are imported concurrently."""
    chunks = batched(lines, CHUNK_SIZE, strict=False)
    return group((import_chunk.step(list(chunk)) for chunk in chunks), description="Chunks")


@ticker_function("import-chunk", atomic=True)
def import_chunk(lines: list[str]) -> int:
    """Stores one chunk of prices: all of them, exactly once."""
    for line in lines:
        sku, _, price = line.partition(",")
        try:
            Product.objects.update_or_create(sku=sku, defaults={"price": Decimal(price)})
        except InvalidOperation:
            raise Fail(f"{line!r} has no price.") from None
    return len(lines)


@ticker_function("report-import", queue_name="mail")
def report_import() -> str:
    """Runs once, after every chunk."""
    report = f"Imported {sum(get_context().parent_result)} prices."
    send_mail("Import done", report, None, ["buying@example.com"])
    return report


@ticker_function("report-failed-import", queue_name="mail")
def report_failed_import() -> None:
    """Tells the buyers that their price list was not imported."""
    send_mail("Import failed", "See the job in the admin.", None, ["buying@example.com"])


def start_import(lines: list[str]) -> TimeTicker:
    return (
        import_prices.using(description=f"Import {len(lines)} prices")
        .step(lines)
        .with_child(report_import.step())
        .with_child(report_failed_import.step(), when=RunCondition.ON_FAILURE_OR_CANCELLED)
        .enqueue()
    )
