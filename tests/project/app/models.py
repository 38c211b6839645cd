from django.db import models

from django_ticker.models import Job, TimeTicker


class Note(models.Model):
    text = models.CharField(max_length=100)

    def __str__(self):
        return self.text


class Bookmark(models.Model):
    """A user's own row that points at a job."""

    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="+")
    ticker = models.ForeignKey(TimeTicker, models.PROTECT, null=True, related_name="+")

    def __str__(self):
        return str(self.job_id)
