import pytest
from django.db import connection, transaction

from tests.project.app import tickers

pytestmark = [pytest.mark.only_on("postgresql"), pytest.mark.django_db(transaction=True)]


def test_a_rollback_keeps_the_projects_own_prepared_statements():
    with connection.cursor() as cursor:
        cursor.execute("PREPARE project_statement AS SELECT 7")
        for _ in range(20):
            tickers.noop.enqueue()
        with transaction.atomic():
            tickers.noop.enqueue()
            transaction.set_rollback(True)

        cursor.execute("EXECUTE project_statement")
        assert cursor.fetchone() == (7,)
        cursor.execute("DEALLOCATE project_statement")
