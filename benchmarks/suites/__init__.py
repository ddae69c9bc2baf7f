"""One module per subject. Each has `rows()`, which yields what it measured."""
