"""An independent model of the chain rules, which tests compare with the stored jobs."""

from django_ticker.choices import FINISHED
from django_ticker.models import Job

RUNS_AFTER = {
    "on_success": {"succeeded"},
    "on_failure": {"failed"},
    "on_cancelled": {"cancelled"},
    "on_failure_or_cancelled": {"failed", "cancelled"},
    "on_any_completed": {"succeeded", "failed", "cancelled"},
}


def find_stranded_jobs():
    """Return the `waiting` jobs that no remaining job or cron will release."""
    jobs = {job.pk: job for job in Job.objects.exclude(root_id=None, has_children=False, kind="")}
    unfinished = [job for job in jobs.values() if job.status not in FINISHED]
    unfinished_group_ids = {job.group_id for job in unfinished}
    returning_job_ids = {job.parent_id for job in unfinished if job.kind == "returned"}

    def is_stranded(job):
        if job.kind and job.started_at:
            return job.pk not in unfinished_group_ids
        if job.parent_id is None:
            return not (job.cron_ticker and job.cron_ticker.has_line)
        return jobs[job.parent_id].is_finished and job.parent_id not in returning_job_ids

    return [job for job in unfinished if job.status == "waiting" and is_stranded(job)]
