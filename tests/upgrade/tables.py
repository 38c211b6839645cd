"""Reads and writes rows as the database stores them, without the app's models."""

from django.db import connection, transaction

TABLE_PREFIXES = ("django_ticker_", "auth_", "django_content_type")
# Each bypasses the driver's conversion to Python types.
RAW_VALUE = {"sqlite": "+{}", "postgresql": "{}::text", "mysql": "CAST({} AS CHAR)"}


def get_columns():
    introspection = connection.introspection
    with connection.cursor() as cursor:
        return {
            table: [column.name for column in introspection.get_table_description(cursor, table)]
            for table in introspection.table_names()
            if table.startswith(TABLE_PREFIXES)
        }


def read_rows(table, columns):
    quoted = map(connection.ops.quote_name, columns)
    values = ", ".join(map(RAW_VALUE[connection.vendor].format, quoted))
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {values} FROM {table}")
        return sorted(map(list, cursor.fetchall()), key=str)


def replace_rows(tables):
    with connection.constraint_checks_disabled(), transaction.atomic():
        with connection.cursor() as cursor:
            for table in tables:
                cursor.execute(f"DELETE FROM {table}")
            for table, content in tables.items():
                columns = ", ".join(map(connection.ops.quote_name, content["columns"]))
                placeholders = ", ".join(["%s"] * len(content["columns"]))
                for row in content["rows"]:
                    cursor.execute(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", row)
        connection.check_constraints()


def parse_statements(sqlmigrate_output):
    return [line for line in sqlmigrate_output.splitlines() if not line.startswith("--")]
