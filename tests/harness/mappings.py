"""Finds the segment that a tensor is in."""

from shmd_client.memory.mapping import containing


def mapping_of(tensor):
    return containing(tensor.untyped_storage().data_ptr())
