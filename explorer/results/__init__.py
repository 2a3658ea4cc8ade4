"""What was measured, as plain values with their files, tables and plots."""
