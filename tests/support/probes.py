"""Requests to a worker's `/live` and `/ready`."""

from urllib.error import HTTPError
from urllib.request import urlopen


def get_probe_status(port, path, host="127.0.0.1"):
    try:
        with urlopen(f"http://{host}:{port}{path}") as response:
            return response.status
    except HTTPError as error:
        with error:
            return error.code
    except OSError:
        return None


def get_probe_arguments(port):
    return "--health-port", port, "--health-host", "127.0.0.1"
