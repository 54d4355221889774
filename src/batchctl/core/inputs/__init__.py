"""The `on_…` functions that apply the requests of users and the reports of engines to the state."""
