"""This process's link to a daemon. Nothing here imports torch: the command uses it too."""
