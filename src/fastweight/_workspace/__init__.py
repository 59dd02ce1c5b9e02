"""A folder that is being edited: its files, its model, and recall that keeps up with both."""
