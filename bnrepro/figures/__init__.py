"""The paper's Figures 1 to 4, drawn from run folders, and the evaluation that Figure 4 needs."""
