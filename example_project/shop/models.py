from uuid import uuid7

from django.db import models


class Product(models.Model):
    sku = models.CharField(max_length=20, primary_key=True)
    price = models.DecimalField(max_digits=8, decimal_places=2)

    def __str__(self) -> str:
        return self.sku


class Order(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid7)
    email = models.EmailField()
    is_paid = models.BooleanField(default=False)

    def __str__(self) -> str:
        return f"Order {self.id.hex[-6:]}"
