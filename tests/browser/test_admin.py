"""The admin in a real browser, under a strict Content Security Policy, with a real worker."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from django_ticker import Status
from django_ticker.models import Job
from tests.project.app import tickers
from tests.support.servers import find_binary
from tests.support.waiting import wait_for_status


@pytest.fixture
def page(live_server, workers, admin_user, monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # Playwright runs a loop in this thread.
    workers.start()
    errors = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=find_binary("chromium"))
        page = browser.new_page(base_url=live_server.url)
        page.route("**/favicon.ico", lambda route: route.fulfill(status=204))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        expect.set_options(timeout=20_000)
        page.goto("/admin/django_ticker/")
        page.fill("#id_username", "admin")
        page.fill("#id_password", "password")
        page.press("#id_password", "Enter")
        page.wait_for_selector("#ticker-live")
        yield page
        browser.close()
    assert errors == []


def test_add_a_cron_see_its_preview_and_watch_it_run(page):
    page.goto("/admin/django_ticker/cronticker/add/")
    preview = page.locator("#ticker-preview")

    page.fill("#id_expression", "0 22-2 * * *")
    expect(preview).to_contain_text("22-23,0-2")
    page.fill("#id_expression", "30 2 25-31 3 *")
    expect(preview).to_contain_text("clocks")
    page.fill("#id_expression", "* * * * * *")
    expect(preview).to_contain_text("Every second")
    expect(preview.locator("li")).to_have_count(5)
    page.select_option("#id_function", "noop")
    page.get_by_role("button", name="Save and continue editing").click()

    expect(page.locator(".ticker-strip .ticker-succeeded").nth(1)).to_be_visible()
    page.get_by_role("button", name="Pause").click()
    expect(page.locator(".ticker-why")).to_contain_text("It is paused")


def test_add_a_job_with_a_child_from_its_example(page):
    page.goto("/admin/django_ticker/timeticker/add/")

    page.select_option("#id_function", "remind")
    expect(page.locator("#ticker-function")).to_contain_text("order_id: UUID")
    page.fill("#id_arguments", page.inner_text("[data-example]"))
    page.get_by_text("Add another Child").click()
    page.select_option("#id_children-0-function", "pass-on")
    page.get_by_role("button", name="Save and continue editing").click()

    expect(page.locator(".ticker-tree .ticker-succeeded")).to_have_count(2)


def test_cancel_a_running_job(page):
    job = wait_for_status(tickers.report.enqueue(blocks=True), Status.RUNNING)
    page.goto(f"/admin/django_ticker/timeticker/{job.pk}/change/")
    expect(page.locator(".ticker-progress")).to_contain_text("3 / 3")

    page.get_by_role("button", name="Cancel").click()

    expect(page.locator("#ticker-status")).to_have_text("Cancelled")


def test_find_a_failure_on_the_overview_and_retry_it(page):
    job = tickers.finish_with.enqueue("failed")

    page.get_by_role("link", name=re.compile("^end-as")).click()  # The page refreshes itself.
    expect(page.locator(".ticker-attempt pre")).to_contain_text("ValueError: It broke.")
    Job.objects.filter(pk=job.pk).update_unchecked(arguments={"outcome": "fixed"})
    page.get_by_role("button", name="Retry").click()

    expect(page.locator("#ticker-status")).to_have_text("Succeeded")
