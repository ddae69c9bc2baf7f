"""What the server, the keeper and systemd hand each other, so that state outlives a process."""
