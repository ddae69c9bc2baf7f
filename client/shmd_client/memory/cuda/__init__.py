"""GPU memory, and host memory that is page-locked for a GPU."""
