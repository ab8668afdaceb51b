"""Meshes, and regrouping shards without copying them."""
