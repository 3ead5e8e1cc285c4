"""How the demos show a check."""


def check(what: str, received: object, wanted: object, shown: str) -> bool:
    print(f"{what:<24}{shown:<58} {'agrees' if received == wanted else 'DIFFERS'}")
    return received == wanted
