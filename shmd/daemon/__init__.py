"""The daemon: a keeper process, and the server that it starts."""
