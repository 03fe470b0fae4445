"""A folder for each subject, with its claims, sweeps, experiments and figures. Beside them, the rules of a verdict."""
