"""What is done with gradients of a curve. Internal: `jaxscm` exports the public names."""
