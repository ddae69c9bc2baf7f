"""Tensors cross multiprocessing by reference. Plain pickle and torch.save stay by value."""
