"""From a descriptor to a mapping to a tensor."""
