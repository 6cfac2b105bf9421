"""The executor that spreads a plan over the nodes of a Ray cluster. `sizing` imports no Ray."""
