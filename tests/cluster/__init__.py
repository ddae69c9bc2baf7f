"""The recipes of docs/containers.md, under a real Slurm, runc and gVisor."""
