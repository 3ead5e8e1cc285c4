"""Users for tests. The token of each is its name with a prefix."""

import json


def token(name):
    return f"s3cret-{name}"


def user_keys(folder, **users):
    """Keys for the table [broker] of `make_config`."""
    keys = {}
    for name, settings in users.items():
        path = folder / f"{name}.token"
        path.write_text(f"{token(name)}\n")
        for key, value in {"token_file": str(path), **settings}.items():
            keys[f"users.{json.dumps(name)}.{key}"] = value
    return keys
