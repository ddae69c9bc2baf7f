"""The contract between the daemon and its clients: messages, errors, addresses and framing."""
