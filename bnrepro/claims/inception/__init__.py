"""Section 4.2: Figures 2 to 4. Each verdict is about the data and the preset that it names."""
