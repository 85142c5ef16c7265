"""Integration with error control. It sees the model only through `dynamics.system.System`."""
