"""`rbmq doctor`"""

import os

import typer

from rbmq.broker._settings import settings_of
from rbmq.cli._options import ConfigOption
from rbmq.cli._terminal import printable, write
from rocketnet._core import resolve_config


def doctor(config: ConfigOption = None) -> None:
    """Tell which transports work here, and how to fix those that do not.

    It sends a message to itself over each, and fails only if the config's transport does not work.
    """
    # The other subcommands start faster without these.
    from rbmq.cli._doctor.checkup import examine_on_loopback
    from rbmq.cli._doctor.rdma import examine_rdma
    from rbmq.cli._doctor.tls import examine_tls

    settings = resolve_config(config)
    checkups = {name: examine_on_loopback(name, settings) for name in ("tcp", "shm")}
    checkups["rdma"] = examine_rdma(settings)
    checkups["tls"] = examine_tls(settings)

    lines = []
    for name, checkup in checkups.items():
        lines.append(f"{name}: {checkup.verdict}")
        lines += [f"  {label + ':':<15}{text}" for label, text in checkup.findings]
    works = checkups[settings.transport].works and checkups["tls"].works
    outcome = "works" if works else "does not work"
    choice = settings.transport + (" with TLS" if settings.tls else "")
    lines += ["", f"The config chooses {choice}, which {outcome} here."]
    lines += [
        f"A broker cannot serve {name} here, which transports under [broker] lists."
        for name in settings_of(settings).transports or ()
        if not checkups[name].works
    ]
    write(os.fsencode("".join(f"{printable(line)}\n" for line in lines)))
    raise typer.Exit(0 if works else 1)
