"""One request and its reply, on either socket. A broken connection raises OSError."""
