"""Checks a machine or a cluster: what is installed, and whether a reshard between hosts works."""
