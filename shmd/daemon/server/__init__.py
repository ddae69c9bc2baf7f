"""The process that answers clients."""


def main() -> None:
    """The keeper of every release starts a server by this name, so it must stay here."""
    # Only now, or the command would load gRPC whenever it imports a module of this package.
    from shmd.daemon.server import startup

    startup.main()
