"""Pictures and pages: of a run, a plan and a schedule."""
