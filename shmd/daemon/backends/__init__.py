"""How the memory of each kind of device is made."""
