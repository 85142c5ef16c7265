"""Datasets and files. Internal: `jaxscm` exports the public names."""
