"""What the server tells its operator: metrics, and a log of events."""
