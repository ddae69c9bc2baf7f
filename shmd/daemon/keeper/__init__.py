"""The process that holds a copy of the server's state, and starts a new server when one ends."""
