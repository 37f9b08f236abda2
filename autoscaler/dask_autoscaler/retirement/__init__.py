"""Who may go, in what order, and the steps of one drain. All but `drainer` and `calls` are pure."""
