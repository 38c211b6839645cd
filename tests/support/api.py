import json


def call_api(client, method, path, body=None):
    text = body if isinstance(body, str) else json.dumps(body)
    return client.generic(
        method, f"/api/ticker/{path}", text if body is not None else "", "application/json"
    )
