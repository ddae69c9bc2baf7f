"""The `shmd` command."""
