"""The one style, tables, and the figures that suit any run. Nothing here loads matplotlib until it draws."""
