"""Integration with error control. It knows its problem only as a `flow.base.Flow`."""
