from django.db import models


class Account(models.Model):
    balance = models.IntegerField(default=0)

    def __str__(self):
        return str(self.balance)


def account_exists(n):
    return Account.objects.filter(pk=n).exists()


def read_and_write(n):
    account = Account.objects.get(pk=n % 1000 + 1)
    account.balance += 1
    account.save()
