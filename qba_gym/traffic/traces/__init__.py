"""Reading request logs: one table of formats, one reader per container, one parser per kind of cell."""
