"""Many curves at once: on all cores, on GPUs or on a cluster."""
