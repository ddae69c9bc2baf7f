"""The `shmd` command, one file per subcommand."""
