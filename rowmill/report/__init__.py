"""What people see of a run: its progress, a summary, an HTML page, and the same for Prefect and for notebooks."""
