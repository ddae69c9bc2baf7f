"""Tensors cross multiprocessing by reference. Plain pickle and torch.save stay by value."""

import shmd_client.pickling.pools  # noqa: F401
