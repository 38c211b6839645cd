"""A temporary Redis server on loopback, with persistence off."""

import redis

from tests.support.servers import Server, find_binary


class RedisServer(Server):
    def build_command(self):
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        return [find_binary("redis-server"), *address, "--save", ""]

    def is_accepting_connections(self):
        try:
            with redis.Redis.from_url(self.url) as client:
                return client.ping()
        except redis.ConnectionError:
            return False

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"
