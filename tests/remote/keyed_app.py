"""NDIF's API, with a table of keys in place of its Postgres database."""

import json
import os

from ndif.common.providers.postgres import PostgresProvider
from ndif.services.api.app import app  # noqa: F401 - gunicorn serves it

TAGS = json.loads(os.environ["KEY_TAGS"])


async def fetch(query, key):
    return [{"user_id": 1, "email": None, "user_tag": TAGS[str(key)]}] if str(key) in TAGS else []


PostgresProvider.enabled, PostgresProvider.fetch = lambda: True, fetch
