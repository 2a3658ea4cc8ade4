"""From a recipe to the fusions that nvFuser compiles well."""
