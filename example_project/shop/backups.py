import logging

from django.core import serializers

from example_project.shop.models import Order

logger = logging.getLogger(__name__)


class BackupJob:
    """Serializes the orders. A real shop would upload the result."""

    def __call__(self) -> int:
        size = len(serializers.serialize("json", Order.objects.iterator()))
        logger.info("Backed up %d bytes of orders.", size)
        return size
