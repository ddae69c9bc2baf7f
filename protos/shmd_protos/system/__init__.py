"""What the daemon and its clients both ask of the kernel and of NVIDIA's driver."""
