"""Order operations for the shop's views."""

from datetime import timedelta

from django.db import transaction

from example_project.shop.models import Order
from example_project.shop.tickers import notify_warehouse, send_reminder


@transaction.atomic
def place_order(email: str, remind_after: timedelta = timedelta(hours=24)) -> Order:
    """The order and its reminder are stored together, or not at all."""
    order = Order.objects.create(email=email)
    reminder = send_reminder.using(
        run_after=remind_after, key=order.pk, description=f"Remind {email}"
    )
    reminder.enqueue(order.pk)
    return order


@transaction.atomic
def mark_paid(order: Order) -> None:
    order.is_paid = True
    order.save()
    send_reminder.cancel(key=order.pk)
    notify_warehouse.enqueue(order.pk)
