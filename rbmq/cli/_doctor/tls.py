"""Whether this build has TLS, and whether the config's [tls] can be used."""

from collections.abc import Callable

from rbmq.broker._settings import settings_of
from rbmq.cli._doctor.checkup import Checkup
from rocketbufs import Config, ConfigError
from rocketnet._core import TlsSettings, client_context, import_openssl, server_context


class TlsCheckup(Checkup):
    """It `works` unless it stops a client with this config. No handshake is tried, since the
    certificate need not name this machine."""

    @property
    def verdict(self) -> str:
        if not self.built:
            return "not built"
        return "built" if self.works else "built, but a client cannot use this config"


def examine_tls(config: Config) -> Checkup:
    checkup = TlsCheckup(works=config.tls is None)
    try:
        import_openssl()
    except ImportError as error:
        checkup.built = False
        checkup.fault(
            f"the module cannot load: {error}",
            "install libssl-dev, and then rocketbufs again, "
            "with pip's --force-reinstall --no-cache-dir",
        )
        return checkup
    if config.tls:
        trusts = _examine_files(checkup, config.tls)
        checkup.works = trusts and config.transport == "tcp"
        _examine_transports(checkup, config)
    return checkup


def _examine_files(checkup: Checkup, settings: TlsSettings) -> bool:
    """Returns whether a client has what it needs."""

    def loads(load: Callable[[TlsSettings], object], label: str, success: str) -> None:
        try:
            load(settings)
        except (ConfigError, OSError) as error:
            cause, _, way_out = str(error).partition("; ")
            checkup.fault(cause, way_out or f"check {label} under [tls]")
        else:
            checkup.note(label, success)

    trusted = f"{settings.ca} loads" if settings.ca else "not set, so the system's are trusted"
    loads(lambda its: client_context(TlsSettings(its.ca)), "ca", trusted)
    if settings.cert or settings.key:
        loads(server_context, "cert and key", f"{settings.cert} and {settings.key} load")
    else:
        checkup.note(
            "cert and key", "not set; only a broker, or a client without a token, needs them"
        )
    try:
        return bool(client_context(settings))
    except (ConfigError, OSError):
        return False


def _examine_transports(checkup: Checkup, config: Config) -> None:
    if config.transport != "tcp":
        checkup.fault(
            f"{config.transport} is never encrypted, so clients refuse it in a config with [tls]",
            'set transport = "tcp", or use a config without [tls]',
        )
    for name in settings_of(config).transports or ():
        if name not in ("tcp", config.transport):
            checkup.note(name, "never encrypted, so its clients need a config without [tls]")
