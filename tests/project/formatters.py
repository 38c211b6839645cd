import logging


class RedactingFormatter(logging.Formatter):
    def format(self, record):
        return super().format(record).replace("hunter2", "[redacted]")
