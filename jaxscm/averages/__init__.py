"""Gaussian averages of activations. Internal: the public names are exported by `jaxscm`."""
