"""What `meshift explain` prints, and the page of a run."""
