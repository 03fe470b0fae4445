"""Figures, tables and the report, drawn from run folders."""
