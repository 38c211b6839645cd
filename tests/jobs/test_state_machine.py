"""Random sequences of operations on jobs, checked against the invariants."""

from contextlib import suppress
from datetime import timedelta

import pytest
import time_machine
from django.db import IntegrityError, transaction
from django.db.models import F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from django_ticker import RunCondition, Status, TickerValidationError, clock, group, sequence
from django_ticker.choices import UNCLAIMED, UNFINISHED
from django_ticker.execution.inline import InlineRunner
from django_ticker.jobs.actions import process_cancel_requests
from django_ticker.jobs.leases import renew_lease, rescue_jobs
from django_ticker.jobs.resolver import release_concurrent_children
from django_ticker.models import Job
from django_ticker.registry import compute_hash
from tests.project.app import tickers
from tests.support.chains import find_stranded_jobs
from tests.support.jobs import MONDAY, drain_jobs, make_cron, run_scheduler

steps = st.builds(
    lambda how, retries, delay: tickers.finish_with.using(retries=retries, run_after=delay).step(
        how
    ),
    st.sampled_from(["succeeded", "failed", "skipped"]),
    st.integers(0, 1),
    st.sampled_from([None, None, 40]),
) | st.builds(tickers.fan_out.step, st.lists(st.sampled_from(["succeeded", "failed"]), max_size=2))
workflows = st.recursive(
    steps,
    lambda parts: st.one_of(
        st.builds(
            lambda a, b, when: a.with_child(b, when), parts, parts, st.sampled_from(RunCondition)
        ),
        st.lists(parts, max_size=3).map(group),
        st.lists(parts, min_size=1, max_size=3).map(sequence),
    ),
    max_leaves=6,
)
indexes = st.integers(0, 1000)
selections = st.lists(indexes, min_size=1, max_size=3)
keys = st.sampled_from(["a", "b"])
edits = st.sampled_from(
    [
        {"description": "Noted"},
        {"priority": 7},
        {"priority": 500},
        {"priority": F("priority") - 60},
        {"run_after": F("run_after") + timedelta(seconds=50)},
        {"arguments": {"outcome": "failed"}},
        {"function": "echo", "arguments": {}},
        {"run_condition": "in_progress"},
        {"run_condition": "on_failure"},
        {"status": "cancelled"},
        {"status": "ready"},
        {"key": "b"},
        {"parent_id": None},
        {"group_id": None},
    ]
)


def dump_jobs():
    return list(Job.objects.order_by("pk").values())


def call_or_change_nothing(function, /, *args, **kwargs):
    """A rejected write must store nothing, and no write may change a running job's call."""
    running = Job.objects.filter(status=Status.RUNNING).order_by("pk")
    calls = running.values_list("pk", "function", "arguments", "priority", "run_after")
    jobs_before, calls_before = dump_jobs(), list(calls.all())
    try:
        function(*args, **kwargs)
    except TickerValidationError:
        assert dump_jobs() == jobs_before
    assert list(calls.all()) == calls_before


class JobStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.atomic = transaction.atomic()
        self.atomic.__enter__()
        self.travel = time_machine.travel(MONDAY.timestamp(), tick=False)
        self.time = self.travel.start()
        self.exclusive_cron = make_cron(overlap="wait", catchup="all")
        self.overlapping_cron = make_cron(catchup="once")
        self.known_ids, self.claims = set(), []

    def get_job(self, index):
        jobs = Job.objects.order_by("pk")
        return jobs[index % len(jobs)]

    @rule(chain=workflows)
    def enqueue_chain(self, chain):
        self.known_ids.add(chain.enqueue().pk)

    @rule(key=keys, on_conflict=st.sampled_from(["keep", "replace"]))
    def enqueue_with_key(self, key, on_conflict):
        job = tickers.finish_with.using(key=key, on_conflict=on_conflict).enqueue("succeeded")
        assert (job.function, job.key, job.started_at) == ("end-as", key, None)
        self.known_ids.add(job.pk)

    @rule(
        options=st.lists(st.tuples(st.none() | keys, st.none() | indexes), min_size=1, max_size=3),
        ignore_conflicts=st.booleans(),
    )
    def bulk_create(self, options, ignore_conflicts):
        jobs = [
            Job(
                function="end-as",
                arguments={"outcome": "succeeded"},
                key=key,
                parent=self.get_job(index)
                if self.known_ids and index is not None and not key
                else None,
            )
            for key, index in options
        ]
        with suppress(IntegrityError):  # One key twice in the batch.
            call_or_change_nothing(Job.objects.bulk_create, jobs, None, ignore_conflicts)

    @precondition(lambda self: self.known_ids)
    @rule(selection=selections, values=edits, method=st.sampled_from(["update", "bulk", "upsert"]))
    def edit_jobs(self, selection, values, method):
        jobs = [self.get_job(index) for index in selection]
        for job in jobs:
            vars(job).update(values)
        if method == "update":
            call_or_change_nothing(Job.objects.filter_ids(job.pk for job in jobs).update, **values)
        elif method == "bulk":
            call_or_change_nothing(Job.objects.bulk_update, jobs, values)
        else:
            call_or_change_nothing(Job.objects.bulk_create, jobs, None, False, True, values, ["id"])

    @precondition(lambda self: self.known_ids)
    @rule(selection=selections)
    def delete_jobs(self, selection):
        # Not occurrences, since the invariant counts them.
        selected = Job.objects.filter_ids(self.get_job(index).pk for index in selection).filter(
            origin=""
        )
        expected = {job.pk for job in selected}
        expected.update(descendant.pk for job in selected for descendant in job.descendants())
        call_or_change_nothing(selected.delete)
        assert self.known_ids - set(Job.objects.values_list("pk", flat=True)) in (set(), expected)
        if not selected.all().exists():
            self.known_ids -= expected

    @rule(count=st.integers(1, 3))
    def claim_jobs(self, count):
        runner = InlineRunner()
        renew_lease(runner.worker, clock.now())
        for _, claim in zip(range(count), runner.iter_claims(), strict=False):
            assert Job.objects.get(pk=claim.job_id).run_after <= clock.now()
            release_concurrent_children([claim.job_id], clock.now())
            self.claims.append((runner, claim))

    @precondition(lambda self: self.claims)
    @rule(index=indexes)
    def finish_job(self, index):
        runner, claim = self.claims.pop(index % len(self.claims))
        row = Job.objects.filter(pk=claim.job_id).values()
        if (before := row.first()) is None:
            return  # It was deleted after its claim was lost.
        runner.run(claim._replace(starts_children=False))
        if (before["status"], before["claims"]) != (Status.RUNNING, claim.number):
            assert row.get() == before, "A lost claim wrote an outcome."

    @precondition(lambda self: self.known_ids)
    @rule(index=indexes, action=st.sampled_from(["cancel", "retry", "run_now"]))
    def perform_action(self, index, action):
        getattr(self.get_job(index), action)()

    @rule()
    def rescue_abandoned_jobs(self):
        rescue_jobs(clock.now())

    @rule(seconds=st.sampled_from([1, 31, 60, 200]))
    def advance_time(self, seconds):
        self.time.shift(timedelta(seconds=seconds))
        run_scheduler()

    @invariant()
    def check_no_job_is_lost_duplicated_or_stranded(self):
        stored_ids = set(Job.objects.values_list("pk", flat=True))
        assert self.known_ids <= stored_ids
        self.known_ids = stored_ids
        assert find_stranded_jobs() == []
        assert self.exclusive_cron.occurrences.filter(status__in=["ready", "running"]).count() <= 1
        minutes = int((clock.now() - MONDAY).total_seconds() + 30) // 60
        slots = list(self.overlapping_cron.occurrences.values_list("scheduled_for", "metadata"))
        assert sum(metadata.get("missed", 1) for _, metadata in slots) == minutes
        assert (
            self.exclusive_cron.occurrences.count()
            == len(dict(self.exclusive_cron.occurrences.values_list("scheduled_for", "pk")))
            == minutes
        )

    @invariant()
    def check_options_and_keys(self):
        jobs = Job.objects.filter(kind="")
        assert not jobs.exclude(priority__range=(-100, 100)).exists()
        assert not jobs.filter(status=Status.READY, run_after__gt=clock.now()).exists()
        for function, key, key_hash in jobs.values_list("function", "key", "key_hash"):
            assert key_hash in (None, compute_hash(function, key))
        unstarted = jobs.filter(status__in=UNCLAIMED, claims=0).exclude(key=None)
        assert not unstarted.filter(key_hash=None).exists()

    def teardown(self):
        try:
            for _ in range(12):
                self.time.shift(timedelta(seconds=100))
                rescue_jobs(clock.now())
                process_cancel_requests(InlineRunner().worker, clock.now())
                type(self.overlapping_cron).objects.update_unchecked(is_enabled=False)
                drain_jobs()
                if not Job.objects.filter(status__in=UNFINISHED).exists():
                    return
            pytest.fail(f"Left over: {Job.objects.filter(status__in=UNFINISHED).values()}")
        finally:
            self.travel.stop()
            transaction.set_rollback(True)
            self.atomic.__exit__(None, None, None)


def test_no_history_loses_a_job_duplicates_a_slot_or_strands_a_child(db):
    run_state_machine_as_test(
        JobStateMachine, settings=settings(max_examples=40, stateful_step_count=30)
    )
