"""The nvFuser executor: from a recipe to fusions, their source, and their schedules."""
