"""The equations of motion and their solution. Internal: `jaxscm` exports the public names."""
