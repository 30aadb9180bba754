"""Plain data that the parts of the compiler share: graphs, layouts, decisions, plans, options and hardware."""
