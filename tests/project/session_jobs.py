"""Jobs that read and change the state of their database session."""

import asyncio
import os
from contextlib import nullcontext

from asgiref.sync import sync_to_async
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models.expressions import RawSQL

from django_ticker import ticker_function
from django_ticker.models import Job
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.sessions import get_marker, get_marker_statement, run_sql, set_marker
from tests.support.waiting import wait_until


async def wait_for_gate(name="gate"):
    while not event_log.is_open(name):
        await asyncio.sleep(0.01)


@ticker_function("leave-marker")
def leave_marker(method: str):
    connection.marker = 7
    if method == "cursor":
        set_marker(7)
    elif method == "driver":
        Note.objects.count()
        connection.connection.cursor().execute(get_marker_statement(7))
    else:
        is_postgresql = connection.vendor == "postgresql"
        sql = "set_config('ticker.marker', '7', false)" if is_postgresql else "@marker := 7"
        list(Job.objects.values_list(RawSQL(sql, ())))


@ticker_function("read-marker")
def read_marker():
    return [get_marker(), getattr(connection, "marker", None)]


@ticker_function("keep-marker")
async def keep_marker(marker: int):
    inherited = await sync_to_async(get_marker)()
    await sync_to_async(set_marker)(marker)
    event_log.write_event("start", label=marker)
    await wait_for_gate()
    return [inherited, await sync_to_async(get_marker)()]


@ticker_function("swap-marker-in-thread")
async def swap_marker_in_thread():
    def swap_marker():
        inherited = get_marker()
        set_marker(7)
        return inherited

    return [await asyncio.to_thread(swap_marker) for _ in range(3)]


@ticker_function("roll-back")
async def roll_back():
    block = transaction.atomic()
    await sync_to_async(block.__enter__)()
    await Note.objects.acreate(text="rolled back")
    await Note.objects.filter(text="locked").aupdate(text="changed")
    event_log.write_event("start", label="roll-back")
    await wait_for_gate()
    await sync_to_async(block.__exit__)(ValueError, ValueError(), None)


@ticker_function("create-note")
async def create_note(text: str, gate: str = "", after: str = ""):
    if after:
        await wait_for_gate(after)
    event_log.write_event("entered", label=text)
    await Note.objects.acreate(text=text)
    event_log.write_event("created", label=text)
    if gate:
        await wait_for_gate(gate)
        await Note.objects.acount()


@ticker_function("update-locked-note")
async def update_locked_note():
    event_log.write_event("entered", label="update")
    return await Note.objects.filter(text="locked").aupdate(text="locked")


@ticker_function("leave-transaction-open")
async def leave_transaction_open(method: str):
    begin = transaction.atomic().__enter__ if method == "atomic" else lambda: run_sql("BEGIN")
    await sync_to_async(begin)()
    await Note.objects.acreate(text="uncommitted")


@ticker_function("iterate-notes")
async def iterate_notes():
    texts = []
    async for note in Note.objects.order_by("pk").aiterator(chunk_size=1):
        texts.append(note.text)
        await asyncio.sleep(0.01)
    return texts


@ticker_function("query-after-end")
async def query_after_end():
    async def create_later():
        await wait_for_gate()
        await Note.objects.acreate(text="later")

    _background_tasks.append(asyncio.create_task(create_later()))


_background_tasks = []


@ticker_function("query-and-wait")
def query_and_wait():
    Note.objects.count()
    event_log.write_event("start")
    wait_until(event_log.is_open)
    return Note.objects.count()


@ticker_function("describe-session")
def describe_session():
    description = run_sql(
        "SELECT pg_backend_pid(), current_setting('TimeZone'), current_user::text, "
        "current_setting('statement_timeout'), current_setting('search_path'), "
        "(SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')"
    )
    run_sql("SET TIME ZONE 'Asia/Tokyo'; RESET ROLE; SET statement_timeout = 0")
    run_sql("SET search_path = elsewhere; SELECT pg_advisory_lock(1)")
    return description


@ticker_function("compare-forked-session")
def compare_forked_session():
    own_pid = run_sql("SELECT pg_backend_pid()")[0]
    connections.close_all()
    if (child := os.fork()) == 0:
        event_log.write_event("child", label=run_sql("SELECT pg_backend_pid()")[0])
        os._exit(0)
    os.waitpid(child, 0)
    return own_pid


@ticker_function("switch-tenant")
def switch_tenant(schema: str = ""):
    if schema:
        connection.set_schema(schema)
    Note.objects.create(text=schema)


class TenantSchemaMiddleware:
    def around(self, job):
        from django_tenants.utils import schema_context

        schema = job.arguments.get("text")
        return schema_context(schema) if schema else nullcontext()


def set_statement_timeout(connection, **kwargs):
    with connection.cursor() as cursor:
        cursor.execute("SET statement_timeout = '9s'")


if "TEST_STATEMENT_TIMEOUT" in os.environ:
    connection_created.connect(set_statement_timeout, sender=type(connections["default"]))


@ticker_function("swap-marker-in-own-loop")
def swap_marker_in_own_loop():
    async def swap_marker():
        inherited = await sync_to_async(get_marker)()
        await sync_to_async(set_marker)(7)
        return [inherited, await sync_to_async(get_marker)()]

    return asyncio.run(swap_marker())


@ticker_function("swap-marker-in-nested-loop")
async def swap_marker_in_nested_loop():
    return await sync_to_async(swap_marker_in_own_loop)()


@ticker_function("leave-savepoint-open", atomic=True)
def leave_savepoint_open():
    transaction.atomic().__enter__()
    Note.objects.create(text="uncommitted")


@ticker_function("assign-alias")
def assign_alias():
    extra = connections["extra"] = connections.create_connection("default")
    return connections["extra"] is extra is not connections["default"]


@ticker_function("make-driver-read-only")
def make_driver_read_only():
    with connection.cursor() as cursor:
        cursor.connection.read_only = True


@ticker_function("hold-session")
async def hold_session():
    await sync_to_async(query_and_wait)()


@ticker_function("create-note-in-background")
async def create_note_in_background():
    _background_tasks.append(asyncio.create_task(Note.objects.acreate(text="background")))
    await asyncio.sleep(0.05)
