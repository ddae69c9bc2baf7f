"""torch's DataLoader, with batches in pool memory and nothing in /dev/shm."""
