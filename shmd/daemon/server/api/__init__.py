"""The two sockets. They carry requests to `operations`, and decide nothing themselves."""
