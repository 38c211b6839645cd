"""The project-level crons, which replace its crontab."""

from django_ticker import Catchup, Frequency, schedule
from example_project.shop.backups import BackupJob

schedule.add("backup", BackupJob).repeat(Frequency.DAILY, at="03:00").lock().recover(Catchup.ONCE)
schedule.command("sessions", "clearsessions").repeat(Frequency.WEEKLY)
