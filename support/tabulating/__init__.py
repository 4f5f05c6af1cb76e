"""For tools.table: reading results, grouping them into rows, and writing the table."""
