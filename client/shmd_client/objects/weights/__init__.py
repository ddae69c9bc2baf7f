"""`Client.weights`: safetensors files, read straight into one segment."""
