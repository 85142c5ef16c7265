"""One learning curve: a scenario is checked, turned into a flow, integrated and labelled."""
