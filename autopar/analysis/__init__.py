"""What a graph means for parallelism: its regions, operator rules, strategies and their costs."""
